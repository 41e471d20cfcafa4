// The start plan, with shell scripts as the programs.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "cli/plan/cache_packing.hpp"
#include "cli/plan/conditions.hpp"
#include "cli/plan/memory_room.hpp"
#include "cli/plan/phases.hpp"
#include "cli/plan/prefetch.hpp"
#include "serialization/archive_writer.hpp"
#include "tests/cli/fixture.hpp"

namespace medusa::testing {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t mebibyte = 1 << 20;

void put(const fs::path& path, const std::string& contents) {
  fs::create_directories(path.parent_path());
  write_file(path, contents);
}

std::vector<std::string> files_under(const std::string& folder) {
  std::vector<std::string> found;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_directory()) found.push_back(entry.path().lexically_relative(folder));
  }
  std::ranges::sort(found);
  return found;
}

class start_plan_test : public command_test {
 protected:
  start_plan_test() {
    for (const cli::known_cache& cache : cli::known_caches()) usual[cache.variable] = std::nullopt;
    usual["XDG_CACHE_HOME"] = std::nullopt;
    usual["HOME"] = home;
    fs::create_directory(home);
    fs::create_directory(pod);
  }

  [[nodiscard]] outcome capture(const std::string& script, const command& flags = {},
                                const command& words = {}) const {
    return medusa(command{"capture", "-o", path} + flags + command{"--", "sh", "-ec", script} + words);
  }

  [[nodiscard]] outcome in_pod(const std::string& script, environment changes = {},
                               const command& words = {}) const {
    changes.emplace("HOME", pod);
    return medusa(command{"run", path, "--", "sh", "-ec", script} + words, changes);
  }

  [[nodiscard]] plan_record plan() const { return get_plan(archive(path)).value(); }

  // Writes an archive whose one cache has one file.
  void write_plan(cache_record cache, const std::string& file_path) const {
    const file out(path, O_WRONLY | O_CREAT | O_TRUNC);
    archive_writer writer(out);
    cache.files.push_back({file_path, 0644, 0, put_blob(writer, "bytes")});
    put_plan(writer, {.caches = {cache}});
    writer.finish({});
  }

  std::string root = fs::canonical(folder.path());
  std::string home = root + "/home";
  std::string pod = root + "/pod";
};

// ---- A program with no graphs

using no_graphs = start_plan_test;

TEST_F(no_graphs, is_captured_and_runs_without_the_library) {
  const std::string script = "echo \"[$LD_PRELOAD]\"";
  const outcome captured = capture(script, {"--probe", "echo answer"});
  ASSERT_TRUE(succeeds(captured, {"holds the start plan alone", "the whole start", "until ready"}));
  EXPECT_EQ(occurrences(captured.out, "libmedusa.so"), 2U);
  EXPECT_TRUE(succeeds(medusa({"verify", path}), {"is whole"}));
  EXPECT_TRUE(succeeds(medusa({"inspect", path}), {"a start plan alone", "until ready"}));
  EXPECT_TRUE(
      succeeds(medusa({"inspect", path, "--json"}), {"\"has_stages\": false", "restored_microseconds"}));
  const outcome same = in_pod(script, {{"LD_PRELOAD", std::nullopt}});
  EXPECT_EQ(same.out + same.err, "[]\n");
  // Another command may have stages, and the library then says why they run.
  EXPECT_TRUE(succeeds(in_pod(script + ";"), {"libmedusa.so"}));
}

TEST_F(no_graphs, fails_if_the_program_does_or_its_starts_differ) {
  EXPECT_TRUE(fails(capture("exit 3"), {"exited with status 3"}));
  const std::string second_has_a_stage = R"(mkdir ~/started || exec "$0" stage=s)";
  EXPECT_TRUE(
      fails(capture(second_has_a_stage, {}, {scripted({}).at(1)}), {"only the second start made a stage"}));
  EXPECT_FALSE(fs::exists(path));
}

// ---- The start cache

using start_cache = start_plan_test;

TEST_F(start_cache, lasts_over_captures_starts_and_is_there_for_any_command) {
  const outcome captured =
      capture("cd \"$MEDUSA_START_CACHE\"; echo [$(ls)]; mkdir -p a/b; echo start >> a/b/list; : > half.tmp");
  ASSERT_TRUE(succeeds(captured, {"1 file (12 bytes) into the start cache"}));
  EXPECT_EQ(captured.out, "[]\n[a half.tmp]\n");
  const std::string show = "cd \"$MEDUSA_START_CACHE\"; ls; cat a/b/list; rm a/b/list";
  for (int again = 0; again < 2; ++again) EXPECT_EQ(in_pod(show).out, "a\nstart\nstart\n");
  EXPECT_EQ(in_pod(show, {{"MEDUSA_PLAN_OFF", "caches, read-ahead"}}).out, "a\nstart\nstart\n");

  const std::string name = "echo \"${MEDUSA_START_CACHE-none}\"";
  EXPECT_EQ(in_pod(name, {{"MEDUSA_PLAN_OFF", "all"}, {"MEDUSA_START_CACHE", "/inherited"}}).out, "none\n");
  fs::permissions(temporary + "/medusa-start-" + std::to_string(geteuid()), fs::perms::all);
  EXPECT_TRUE(succeeds(in_pod(name), {"none\n", "others can write to it"}));
}

TEST_F(start_cache, a_new_one_removes_those_that_no_start_has_used_for_a_week) {
  const auto unpack = [&](const std::string& file) {
    EXPECT_TRUE(succeeds(capture(": > \"$MEDUSA_START_CACHE/" + file + '"')));
    return in_pod("printf %s \"$MEDUSA_START_CACHE\"").out;
  };
  const auto age = [](const std::string& folder, int days) {
    fs::last_write_time(folder, fs::file_time_type::clock::now() - std::chrono::days(days));
  };
  const std::string old = unpack("old");
  const std::string recent = unpack("recent");
  const std::string used_again = unpack("used-again");
  const std::string foreign = fs::path(old).replace_filename("notes");
  fs::create_directory(foreign);
  age(foreign, 8);
  age(old, 8);
  age(recent, 6);
  age(used_again, 8);
  ASSERT_TRUE(succeeds(in_pod("true")));
  EXPECT_TRUE(fs::exists(unpack("new") + "/new"));
  EXPECT_FALSE(fs::exists(old));
  EXPECT_TRUE(fs::exists(foreign));
  EXPECT_TRUE(fs::exists(recent + "/recent"));
  EXPECT_TRUE(fs::exists(used_again + "/used-again"));
}

TEST_F(start_cache, an_unknown_part_is_a_mistake) {
  EXPECT_TRUE(fails(in_pod("true", {{"MEDUSA_PLAN_OFF", "gc,cache"}}), {"\"cache\"", "read-ahead"}, 2));
  EXPECT_TRUE(succeeds(in_pod("true", {{"MEDUSA_PLAN_OFF", "bytecode,imports,gc,"}})));
}

// ---- Caches

class caches : public start_plan_test {
 protected:
  // Like Triton, it compiles a kernel unless the group's file lists one.
  const std::string compiler = R"(
    key=${TRITON_HOME:-$HOME}/.triton/cache/key
    if grep -qs "\"$key/kernel\"" "$key/__grp__kernel"; then cat "$key/kernel"; exit; fi
    mkdir -p "$key"; echo compiled | tee "$key/kernel" > "$key/build.lock"; echo compiling
    echo "\"$key/kernel\"" > "$key/__grp__kernel")";
  const std::string key = pod + "/.triton/cache/key";
};

TEST_F(caches, what_the_start_filled_is_in_place_before_the_program_looks) {
  put(home + "/.triton/cache/other-model/kernel", "old");
  fs::last_write_time(home + "/.triton/cache/other-model/kernel",
                      fs::file_time_type::clock::now() - std::chrono::hours(1));
  const outcome captured = capture(compiler);
  ASSERT_TRUE(succeeds(captured, {"2 files", "into the cache \"triton\""}));
  EXPECT_EQ(captured.out, "compiling\ncompiled\n");
  const outcome restored = in_pod(compiler);
  EXPECT_EQ(restored.out + restored.err, "compiled\n");
  EXPECT_EQ(files_under(pod),
            (std::vector<std::string>{".triton/cache/key/__grp__kernel", ".triton/cache/key/kernel"}));
  EXPECT_EQ(fs::last_write_time(key + "/kernel"), fs::last_write_time(home + "/.triton/cache/key/kernel"));

  // A capture that finds the cache warm carries what it reads there.
  ASSERT_EQ(capture(compiler).out, "compiled\ncompiled\n");
  fs::remove_all(key);
  EXPECT_EQ(in_pod(compiler).out, "compiled\n");
  fs::remove_all(key);
  EXPECT_EQ(in_pod(compiler, {{"MEDUSA_PLAN_OFF", "caches"}}).out, "compiling\n");
}

TEST_F(caches, nothing_is_replaced_or_mixed_or_written_elsewhere) {
  ASSERT_TRUE(succeeds(capture(compiler)));
  put(key + "/kernel", "another build");
  EXPECT_TRUE(succeeds(in_pod("true")));
  EXPECT_EQ(files_under(key), std::vector<std::string>{"kernel"});
  EXPECT_EQ(read_file(key + "/kernel"), "another build");

  put(key + "/kernel", "compiled\n");
  EXPECT_EQ(in_pod(compiler).out, "compiled\n");

  fs::remove_all(key);
  fs::create_directory(root + "/elsewhere");
  fs::create_symlink(root + "/elsewhere", key);
  EXPECT_TRUE(succeeds(in_pod("echo started"), {"started", "is a link"}));
  EXPECT_TRUE(fs::is_empty(root + "/elsewhere"));

  EXPECT_TRUE(
      succeeds(in_pod("echo started", {{"HOME", "/proc/no-home"}}), {"started", "left for the program"}));
}

TEST_F(caches, a_damaged_file_is_never_placed) {
  ASSERT_TRUE(succeeds(capture(compiler)));
  std::string bytes = read_file(path);
  bytes.at(bytes.find("compiled\n")) = 'C';
  write_file(path, bytes);
  EXPECT_TRUE(succeeds(in_pod("echo started"), {"started", "is damaged"}));
  EXPECT_FALSE(fs::exists(key + "/kernel"));
  EXPECT_TRUE(succeeds(in_pod(compiler), {"compiling"}));
}

TEST_F(caches, a_file_with_a_secret_is_not_carried) {
  const std::string script =
      "mkdir -p ~/.cupy/kernel_cache; cd ~/.cupy/kernel_cache; echo \"$1\" > a; echo b > b";
  ASSERT_TRUE(succeeds(capture(script, {"--no-check"}, {"--api-key", "open-sesame"}), {"it holds a secret"}));
  EXPECT_TRUE(succeeds(in_pod("true")));
  EXPECT_EQ(files_under(pod), std::vector<std::string>{".cupy/kernel_cache/b"});
}

TEST_F(caches, each_has_its_conditions) {
  const auto expect_refused = [&](const cache_record& cache, const std::string& file,
                                  const std::string& words) {
    write_plan(cache, file);
    EXPECT_TRUE(succeeds(in_pod("echo started"), {"started", words}));
    EXPECT_TRUE(files_under(pod).empty());
  };
  expect_refused({"vllm", "/cache", "driver 1.0, another GPU"}, "file", "made with driver 1.0, another GPU");
  expect_refused({"flashinfer", "/cache"}, "file", "serves only in /cache");
  expect_refused({"later", "/cache"}, "file", "does not know it");
  for (const char* outside : {"../file", "a/../../file", "/file", "", "a/"}) {
    expect_refused({"vllm", "/cache"}, outside, "not a path inside a cache");
    EXPECT_TRUE(fails(medusa({"verify", path}), {"not a path inside a cache"}));
  }
  write_plan({"vllm", "/cache", cli::installed_gpus()}, "a/file");
  EXPECT_EQ(in_pod("cat ~/.cache/vllm/a/file").out, "bytes");
}

TEST_F(caches, of_a_plugins_cache_only_what_is_read_before_the_plugin_is_carried) {
  put(home + "/modelinfos/llama.json", "{}");
  put(home + "/torch_compile_cache/graph.py", "pass");
  setenv("VLLM_CACHE_ROOT", home.c_str(), 1);
  const auto carried = [&](const std::set<std::string>& by_plugin) {
    const file out(path, O_WRONLY | O_CREAT | O_TRUNC);
    archive_writer writer(out);
    const cli::cache_use use{.opened_folders = {home}, .plugin_variables = by_plugin};
    return cli::pack_caches(writer, use, [](const std::string&) {}).at(0).files;
  };
  EXPECT_EQ(carried({}).size(), 2U);
  const std::vector<cached_file> early = carried({"VLLM_CACHE_ROOT"});
  unsetenv("VLLM_CACHE_ROOT");
  ASSERT_EQ(early.size(), 1U);
  EXPECT_EQ(early[0].path, "modelinfos/llama.json");
}

TEST_F(caches, the_gpus_are_told_from_the_kernel_modules_files) {
  put(home + "/version",
      "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27 2025\nGCC 12.2\n");
  for (const char* bus : {"/gpus/0000:01:00.0", "/gpus/0000:02:00.0"})
    put(home + bus + "/information", std::string("Model: \t\t NVIDIA H100 PCIe\nBus Location: ") + bus);
  EXPECT_EQ(cli::installed_gpus(home), "driver 580.65.06, NVIDIA H100 PCIe");
  EXPECT_EQ(cli::installed_gpus(pod), "no NVIDIA driver");
}

// ---- Reading ahead

std::uint64_t cached_bytes(const std::string& path) {
  const file in = file::open_regular(path);
  void* mapped = mmap(nullptr, in.size(), PROT_READ, MAP_SHARED, in.number(), 0);
  std::vector<unsigned char> pages(in.size() / getpagesize());
  EXPECT_EQ(mincore(mapped, in.size(), pages.data()), 0);
  munmap(mapped, in.size());
  return std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; }) * getpagesize();
}

void evict(const std::string& path) {
  const file in = file::open_regular(path);
  fdatasync(in.number());
  posix_fadvise(in.number(), 0, 0, POSIX_FADV_DONTNEED);
}

class reading_ahead : public start_plan_test {
 protected:
  void SetUp() override {
    for (const std::string& each : {first, second}) {
      put(each, std::string(size, 'w'));
      evict(each);
    }
    if (cached_bytes(first) != 0) GTEST_SKIP() << "the temporary folder keeps its files in memory";
  }

  const std::uint64_t size = 9 * mebibyte;
  const std::string first = root + "/model/z";
  const std::string second = root + "/a";
  const std::string loader = "cd " + root + "; echo log > log; cat model/z a log > /dev/null";
};

TEST_F(reading_ahead, the_starts_files_arrive_while_the_program_does_something_else) {
  ASSERT_TRUE(succeeds(capture(loader, {}, {root + "/model"})));
  std::vector<std::string> own;
  for (const read_file_record& read : plan().reads) {
    if (read.path.starts_with(root)) own.push_back(read.path);
  }
  EXPECT_EQ(own, (std::vector{first, second}));

  const std::string timeline = output + "/timeline.json";
  const auto expect_cached = [&](const std::string& model, std::uint64_t of_first) {
    for (const std::string& each : {first, second}) evict(each);
    write_file(timeline, "");
    const process waiting(
        {program, "run", path, "--timeline", timeline, "--", "sh", "-c", "sleep 600", model}, usual);
    ASSERT_TRUE(eventually([&] { return occurrences(read_file(timeline), "iB ahead") == 1; }));
    EXPECT_EQ(cached_bytes(first), of_first);
    EXPECT_EQ(cached_bytes(second), size);
  };
  expect_cached(root + "/model", size);
  expect_cached(root + "/another-model", 0);
}

TEST_F(reading_ahead, stops_at_its_budget_and_passes_over_what_has_changed) {
  ASSERT_EQ(mkfifo((root + "/pipe").c_str(), 0600), 0);
  const std::vector<read_file_record> reads{{root + "/missing", size},
                                            {root + "/pipe", size},
                                            {second, size + 1, {{0, mebibyte}}},
                                            {first, size},
                                            {second, size, {{0, mebibyte}, {8 * mebibyte, mebibyte}}}};
  EXPECT_EQ(cli::prefetch(reads, 0), 0U);
  EXPECT_EQ(cached_bytes(first), 0U);
  EXPECT_EQ(cli::prefetch({reads[3], reads[4]}, size), size);
  EXPECT_EQ(cached_bytes(first), size);
  EXPECT_EQ(cached_bytes(second), 0U);
  EXPECT_EQ(cli::prefetch(reads, 100 * size), size + 2 * mebibyte);
  fs::resize_file(first, mebibyte);
  EXPECT_EQ(cli::prefetch({reads[3]}, size), mebibyte);
}

TEST_F(reading_ahead, the_program_sees_no_child_signal_or_descriptor) {
  ASSERT_TRUE(succeeds(capture(loader)));
  // A subreaper adopts orphans, as a container's first process does.
  const std::string launch = R"(
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(36, int(sys.argv[1]), 0, 0, 0)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
os.execvp(sys.argv[2], sys.argv[2:]))";
  const std::string look = R"(
import os, signal, sys, time
while len(sys.argv) > 1 and "iB ahead" not in open(sys.argv[1]).read(): time.sleep(0.01)
time.sleep(0.1)
try: print(os.waitpid(-1, os.WNOHANG))
except ChildProcessError: print("no child")
print(signal.sigpending(), os.listdir("/proc/self/fd")))";
  const std::string timeline = output + "/timeline.json";
  const outcome normal = run({"python3", "-c", launch, "0", "python3", "-c", look});
  ASSERT_TRUE(succeeds(normal, {"no child\nset()"}));
  for (const char* adopts : {"0", "1"}) {
    EXPECT_EQ(run({"python3", "-c", launch, adopts, program, "run", path, "--timeline", timeline, "--",
                   "python3", "-c", look, timeline},
                  usual)
                  .out,
              normal.out);
    const auto is_a_companion = [&](const fs::directory_entry& entry) {
      try {
        return occurrences(read_whole_file(entry.path() / "cmdline"), timeline) != 0;
      } catch (const error&) {
        return false;
      }
    };
    EXPECT_TRUE(
        eventually([&] { return std::ranges::none_of(fs::directory_iterator("/proc"), is_a_companion); }));
  }
}

// ---- The memory limit

class memory_limit : public start_plan_test {
 protected:
  memory_limit() { put(root + "/proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n"); }

  void mount(const std::string& groups, const std::string& mounts) {
    put(root + "/proc/self/cgroup", groups);
    put(root + "/proc/self/mountinfo", "20 1 8:1 / / rw - ext4 /dev/sda rw\n" + mounts);
  }

  void set(const std::string& name, const std::string& contents) { put(root + "/cg/" + name, contents); }
};

TEST_F(memory_limit, version_2_counts_the_tightest_group_without_its_cached_files) {
  EXPECT_EQ(cli::memory_room(root), 1000U << 10);
  mount("0::/pod/box\n", "30 20 0:2 / /cg rw shared:4 - cgroup2 cgroup2 rw\n");
  set("pod/box/memory.max", "max\n");
  EXPECT_EQ(cli::memory_room(root), 1000U << 10);
  set("pod/memory.max", "5000\n");
  set("pod/memory.current", "3000\n");
  set("pod/memory.stat", "anon 900\ninactive_file 1500\nactive_file 500\n");
  EXPECT_EQ(cli::memory_room(root), 4000U);
  set("pod/box/memory.high", "700\n");
  EXPECT_EQ(cli::memory_room(root), 700U);
  set("pod/box/memory.current", "800\n");
  EXPECT_EQ(cli::memory_room(root), 0U);
}

TEST_F(memory_limit, version_1_is_found_where_a_container_mounts_its_own_group) {
  mount("5:cpu:/other\n4:memory:/docker/box\n0::/\n",
        "30 20 0:2 /docker/box /cg rw - cgroup cgroup rw,memory\n");
  set("memory.limit_in_bytes", "9223372036854771712\n");
  set("memory.usage_in_bytes", "3000\n");
  set("memory.stat",
      "active_file 1\nhierarchical_memory_limit 5000\ntotal_inactive_file 700\ntotal_active_file 300\n");
  EXPECT_EQ(cli::memory_room(root), 3000U);
}

TEST_F(memory_limit, the_programs_own_memory_comes_first) {
  EXPECT_EQ(cli::prefetch_budget(3000, 2000), 900U);
  EXPECT_EQ(cli::prefetch_budget(1000, 2000), 0U);
  ASSERT_TRUE(succeeds(
      capture("exec python3 -c 'import time; held = b\"x\" * (64 << 20); time.sleep(1)'", {"--no-check"})));
  EXPECT_GE(plan().program_memory, 64 * mebibyte);
}

TEST(plan_phases, a_stage_that_always_runs_counts_with_its_warm_time) {
  const cli::start_times cold{.cuda_used = 10, .first_stage = 20, .ready = 2000, .stages = {900, 50}};
  const cli::start_times warm{.cuda_used = 10, .first_stage = 20, .ready = 200, .stages = {30, 50}};
  const cli::start_times restored{
      .cuda_used = 10, .first_stage = 20, .ready = 100, .stages = {std::nullopt, 5}};
  const phase_record stages = cli::phases_of(cold, warm, &restored).at(2);
  EXPECT_EQ(stages.normal, 950);
  EXPECT_EQ(stages.restored, 35);
}

}  // namespace
}  // namespace medusa::testing
