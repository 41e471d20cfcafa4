// The GPU bundle's script, on a bundle of programs that fail, die and hang.
#include <gmock/gmock.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>

#include "tests/support/process.hpp"

namespace medusa::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

class bundle : public ::testing::Test {
 protected:
  bundle() {
    const fs::path scripts = MEDUSA_BUNDLE_SCRIPTS;
    fs::copy(scripts, folder_ / "share");
    fs::copy(scripts / "run", folder_ / "run");
    fs::create_directories(folder_ / "libexec/tests");
    fs::create_symlink(built("libexec/faulty_program"), folder_ / "libexec/tests/faulty");
    write_file(folder_ / "share/commit.txt", "none\n");
    write_file(folder_ / "share/tests.txt", "missing\nfaulty\tFROM_THE_LIST=a b\n");
  }

  [[nodiscard]] command script(const command& options) const {
    return command{folder_ / "run", "--emulate", "--report", folder_ / "report"} + options;
  }
  [[nodiscard]] std::string report() const { return read_file(folder_ / "report"); }

  temporary_folder folder_;
};

TEST_F(bundle, carries_on_past_a_missing_program_a_failure_and_a_death) {
  const outcome result = run(script({"--only", "missing|faulty|timings"}));
  EXPECT_EQ(result.status, 1) << result;
  EXPECT_THAT(report(), HasSubstr("EMULATED"));
  EXPECT_THAT(report(), HasSubstr("3 of 3 steps FAILED"));
  EXPECT_THAT(report(), HasSubstr("the program ended with status 127"));
  EXPECT_THAT(report(), ContainsRegex("FAILED +faulty +[0-9]+ s  2 passed, 1 skipped, 0 not run\n"
                                      " +faulty.dies ended with status 137\n +faulty.fails\n"));
  EXPECT_THAT(report(), HasSubstr("on purpose"));
}

TEST_F(bundle, stops_a_program_when_its_time_is_up) {
  const outcome result =
      run(script({"--only", "faulty|two_ranks_nccl", "--seconds", "9"}), {{"HANG", folder_ / "child"}});
  EXPECT_EQ(result.status, 1) << result;
  EXPECT_THAT(report(), HasSubstr("ran out of time"));
  EXPECT_THAT(report(), HasSubstr("======== two_ranks_nccl"));
}

TEST_F(bundle, counts_the_tests_that_had_no_time) {
  EXPECT_EQ(run(script({"--only", "faulty", "--seconds", "1"})).status, 1);
  EXPECT_THAT(report(), HasSubstr("0 passed, 0 skipped, 5 not run"));
  EXPECT_THAT(report(), HasSubstr("5 of their tests did not run"));
  EXPECT_THAT(report(), HasSubstr("not run: faulty.dies"));
}

TEST_F(bundle, shards_run_each_test_once) {
  fs::create_symlink(built("libexec/faulty_program"), folder_ / "libexec/tests/starts_test");
  write_file(folder_ / "share/tests.txt", "starts_test\tFROM_THE_LIST=a b\n");
  // nproc answers with this variable.
  EXPECT_EQ(run(script({"--only", "starts_test"}), {{"OMP_NUM_THREADS", "6"}}).status, 1);
  EXPECT_THAT(report(), HasSubstr("2 passed, 1 skipped, 0 not run"));
  EXPECT_THAT(report(), HasSubstr("Google Test filter = faulty.fails:faulty.hangs-"));
}

TEST_F(bundle, writes_the_report_and_leaves_no_process_when_interrupted) {
  ASSERT_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
  const std::string child = folder_ / "child";
  process running(script({"--only", "faulty"}), {{"HANG", child}});
  ASSERT_EQ(run({"sh", "-c", R"(until [ -s "$0" ]; do sleep 0.05; done)", child}).status, 0);
  kill(running.id(), SIGTERM);
  EXPECT_EQ(running.wait().status, 1);
  EXPECT_THAT(report(), HasSubstr("interrupted"));
  int status = 0;
  const pid_t id = std::stoi(read_file(child));
  // It becomes this process's child once its parent has died.
  while (waitpid(id, &status, 0) != id) ASSERT_EQ(kill(id, 0), 0);
  EXPECT_EQ(WTERMSIG(status), SIGKILL);
}

TEST_F(bundle, skips_the_pytorch_steps_without_pytorch) {
  EXPECT_EQ(run(script({"--only", "torch", "--python", "false"})).status, 0);
  EXPECT_THAT(report(), ContainsRegex("skipped +torch_decode .* has no PyTorch that works here"));
  EXPECT_THAT(report(), ContainsRegex("skipped +torch_tests "));
}

// The sample reports what the variables say. A `sync` start loads in 10 s.
constexpr const char* scripted_sample = R"(
import json, os, sys
given = os.environ.get if "medusa" in sys.argv else lambda name, default: default
first = {"tokens": [[1, int(given("TOKEN", 2))]], "seconds": 1 + float(given("PUT_OFF", 0))}
print(json.dumps({
    "device": os.environ.get("DEVICE", "a scripted GPU"), "pytorch": "0", "model": "none", "cache_length": 1,
    "restored": {str(stage): stage >= int(given("RAN", 0)) for stage in range(3)},
    "seconds": {"loading": 3 if "medusa" in sys.argv else 10}, "requests": [first, first | {"seconds": 1}]}))
)";

class pytorch_modes : public bundle {
 protected:
  pytorch_modes() {
    fs::create_directories(folder_ / "share/samples/torch");
    fs::create_directories(folder_ / "share/python");
    fs::create_directories(folder_ / "bin");
    write_file(folder_ / "share/samples/torch/decode.py", scripted_sample);
    write_file(folder_ / "share/python/torch.py", "from unittest.mock import Mock as ones\nones = ones()\n");
    write_file(folder_ / "share/python/transformers.py", "raise ImportError('on purpose')\n");
    write_file(folder_ / "bin/medusa", "#!/bin/sh\nuntil [ $1 = -- ]; do shift; done\nshift\nexec \"$@\"\n");
    fs::permissions(folder_ / "bin/medusa", fs::perms::owner_all);
  }

  int status_with(const std::string& name, const std::string& value) {
    return run(script({"--only", "torch_decode"}), {{name, value}}).status;
  }
};

TEST_F(pytorch_modes, judge_loading_with_what_it_puts_off_and_only_on_a_gpu) {
  EXPECT_EQ(status_with("PUT_OFF", "0.5"), 0);
  EXPECT_THAT(report(), HasSubstr("65.0% shorter than sync. The target, at least 60% shorter, is met"));
  EXPECT_THAT(report(), ContainsRegex("measured on a scripted GPU, .* --plain"));
  EXPECT_EQ(status_with("PUT_OFF", "1.5"), 0);
  EXPECT_THAT(report(), ContainsRegex("55.0% shorter .* is MISSED"));
  EXPECT_EQ(status_with("DEVICE", "an emulated GPU"), 0);
  EXPECT_THAT(report(), HasSubstr("not judged on the emulator"));
}

TEST_F(pytorch_modes, fail_on_other_tokens_and_on_stages_that_ran) {
  EXPECT_EQ(status_with("TOKEN", "3"), 1);
  EXPECT_THAT(report(), ContainsRegex("FAILED .* with_cuda_graph gave other tokens than sync"));
  EXPECT_EQ(status_with("RAN", "2"), 1);
  EXPECT_THAT(report(), ContainsRegex("FAILED .* 2 stages were not restored"));
}

TEST_F(bundle, refuses_bad_options) {
  EXPECT_THAT(run(script({"--python", "absent"})).err, HasSubstr("--python names no program"));
  EXPECT_THAT(run(script({"--seconds", "soon"})).err, HasSubstr("--seconds must be a whole number"));
  EXPECT_THAT(run(script({"--only"})).err, HasSubstr("--only needs a value"));
  EXPECT_THAT(run(script({"--report", folder_ / "absent/report"})).err, HasSubstr("cannot write the report"));
  const outcome nothing = run(script({"--only", "typo"}));
  EXPECT_EQ(nothing.status, 1);
  EXPECT_THAT(nothing.out, HasSubstr("No step's name matches typo"));
}

}  // namespace
}  // namespace medusa::testing
