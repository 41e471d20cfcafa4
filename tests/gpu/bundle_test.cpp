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

TEST_F(bundle, refuses_bad_options) {
  EXPECT_THAT(run(script({"--seconds", "soon"})).err, HasSubstr("--seconds must be a whole number"));
  EXPECT_THAT(run(script({"--only"})).err, HasSubstr("--only needs a value"));
  EXPECT_THAT(run(script({"--report", folder_ / "absent/report"})).err, HasSubstr("cannot write the report"));
  const outcome nothing = run(script({"--only", "typo"}));
  EXPECT_EQ(nothing.status, 1);
  EXPECT_THAT(nothing.out, HasSubstr("No step's name matches typo"));
}

}  // namespace
}  // namespace medusa::testing
