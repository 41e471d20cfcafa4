// The preload reaches every child of an engine, and shares the engine's process with other libraries.
#include <gmock/gmock.h>

#include "tests/interpose/preload.hpp"

namespace medusa::testing {
namespace {

using ::testing::HasSubstr;

class without_cuda : public ::testing::TestWithParam<preload_mode> {
 protected:
  // Returns what the program printed.
  std::string expect_no_change(const command& program, const std::string& before = "",
                               const std::string& after = "") {
    const outcome plain = run(program, {{"LD_PRELOAD", before + " " + after}, {"LD_LIBRARY_PATH", {}}});
    environment changes = preloaded(GetParam(), journals_, before + " " + medusa_library() + " " + after);
    changes["LD_LIBRARY_PATH"] = std::nullopt;
    const outcome with_medusa = run(program, changes);
    EXPECT_EQ(with_medusa.status, plain.status);
    EXPECT_EQ(with_medusa.out, plain.out);
    EXPECT_EQ(with_medusa.err, plain.err);
    EXPECT_TRUE(std::filesystem::is_empty(journals_.path()));
    return plain.out;
  }

  temporary_folder journals_;
};
INSTANTIATE_TEST_SUITE_P(preload, without_cuda, every_mode(), name_of_mode);

TEST_P(without_cuda, is_loaded) {
  EXPECT_THAT(run({"cat", "/proc/self/maps"}, preloaded(GetParam(), journals_)).out,
              HasSubstr("libmedusa.so"));
}

TEST_P(without_cuda, a_shell_keeps_its_output_descriptors_threads_and_signals) {
  const std::string script =
      "echo one | tr a-z A-Z; echo two >&2; ls /proc/self/fd;"
      "grep -E '^(Threads|SigBlk|SigIgn|SigCgt)' /proc/self/status; exit 3";
  EXPECT_THAT(expect_no_change({"sh", "-c", script}), HasSubstr("ONE"));
}

TEST_P(without_cuda, python_loads_extensions_and_forks) {
  const std::string script = R"(
import ctypes, hashlib, os, sqlite3, subprocess, zlib
print(ctypes.CDLL("libm.so.6").ilogb(ctypes.c_double(1024)), hashlib.sha256(zlib.compress(b"x")).hexdigest())
print([hasattr(ctypes.CDLL(None), name) for name in ("puts", "cuInit", "cuMemAlloc_v2", "ncclAllReduce")])
try:
    ctypes.CDLL("libc.so.6").absent
except AttributeError as error:
    print(error)
print(subprocess.check_output(["echo", "child"]), flush=True)
if os.fork() == 0:
    raise SystemExit(5)
print("forked", os.waitstatus_to_exitcode(os.wait()[1]))
)";
  EXPECT_THAT(expect_no_change({"python3", "-c", script}), HasSubstr("forked 5"));
}

TEST_P(without_cuda, a_compiler_makes_the_same_program) {
  const temporary_folder folder;
  write_file(folder / "main.cpp", "extern \"C\" int puts(const char*); int main() { puts(\"built\"); }");
  const std::string script = R"(cd "$1" && "$0" main.cpp -o main && cksum main && ./main && rm main)";
  EXPECT_THAT(expect_no_change({"sh", "-c", script, MEDUSA_COMPILER, folder.path()}), HasSubstr("built"));
}

TEST_P(without_cuda, the_loader_gives_the_same_answers_and_errors) {
  const command program = {test_program("loader_user"), test_program("libplugin.so")};
  const std::string wrapper = test_program("libgetppid_wrapper.so");
  const std::string printed = expect_no_change(program);
  EXPECT_THAT(printed, HasSubstr("the plugin's own symbol by default: libplugin.so"));
  EXPECT_THAT(printed, HasSubstr("50 children found their symbol"));
  EXPECT_THAT(expect_no_change(program, wrapper, ""), HasSubstr("found the next getppid"));
  EXPECT_THAT(expect_no_change(program, "", wrapper), HasSubstr("found the next getppid"));
}

TEST_P(without_cuda, jemalloc_starts_before_or_after_it) {
  const command program = {"sh", "-c", "grep -q jemalloc /proc/self/maps && echo loaded"};
  EXPECT_EQ(expect_no_change(program, "libjemalloc.so.2", ""), "loaded\n");
  EXPECT_EQ(expect_no_change(program, "", "libjemalloc.so.2"), "loaded\n");
}

// Captures the program, and returns what a restored start prints. `libraries` holds libmedusa.so.
std::string restored_output(const command& program, const std::string& libraries = medusa_library()) {
  const temporary_folder folder;
  const std::string archive = folder / "archive.medusa";
  const outcome captured =
      run(command{built("bin/medusa"), "capture", "-o", archive, "--", "env", "LD_PRELOAD=" + libraries} +
          program);
  EXPECT_EQ(captured.status, 0) << captured;
  const outcome restored = run(program, {{"LD_PRELOAD", libraries}, {"MEDUSA_ARCHIVE", archive}});
  EXPECT_EQ(restored.status, 0) << restored;
  EXPECT_THAT(restored.err, ::testing::Not(HasSubstr("cannot be preloaded")));
  return restored.out;
}

TEST(with_cuda, restores_beside_jemalloc) {
  const command program = {test_program("staged_program")};
  EXPECT_EQ(restored_output(program, "libjemalloc.so.2:" + medusa_library()), "restored, read 42\n");
  EXPECT_EQ(restored_output(program, medusa_library() + ":libjemalloc.so.2"), "restored, read 42\n");
}

TEST(with_cuda, restores_a_program_with_its_own_protobuf_and_zstd) {
  EXPECT_EQ(restored_output({built("libexec/staged_program_with_libraries")}),
            "before\nrestored, read 42\nafter\n");
}

TEST(with_cuda, restores_a_program_that_forks) {
  EXPECT_EQ(restored_output({test_program("staged_program"), "fork"}), "restored, read 42\n");
}

}  // namespace
}  // namespace medusa::testing
