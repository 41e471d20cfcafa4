// The sample engine's ranks, without Medusa.
#include <gmock/gmock.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>

#include "tests/samples/engine.hpp"

namespace medusa::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

const command endless = {"--workload", "1000000000"};

void expect_right_sums(const char* kind) {
  NEEDS_RANKS(2, kind);
  for (const int ranks : {2, 3, 8}) {
    if (!obstacle_to(ranks, kind).empty()) continue;
    const outcome result = run({built("libexec/tests/all_reduce_check"), std::to_string(ranks), kind});
    EXPECT_EQ(result.status, 0) << result;
    EXPECT_EQ(result.out, "18 sums are right\n");
  }
}

TEST(all_reduce, one_shot_is_right_in_every_format) { expect_right_sums("one-shot"); }
TEST(all_reduce, two_shot_is_right_in_every_format) { expect_right_sums("two-shot"); }
TEST(all_reduce, nccl_is_right_in_every_format) { expect_right_sums("nccl"); }

class with_each_all_reduce : public ::testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(ranks, with_each_all_reduce, ::testing::Values("custom", "nccl"),
                         [](const auto& test) { return test.param; });

TEST_P(with_each_all_reduce, ranks_started_separately_give_the_same_tokens) {
  NEEDS_RANKS(2, GetParam());
  const command work = {"--workload", "40", "--json"};
  const std::string address = free_loopback_address();
  process follower(engine(work + as_rank(1, GetParam(), address)));
  const json apart = report_of(run(engine(work + as_rank(0, GetParam(), address))));
  EXPECT_EQ(follower.wait().status, 0);
  EXPECT_EQ(tokens_of(apart), tokens_of(report_of(run(engine(work + on_ranks(2, GetParam()))))));
}

TEST_P(with_each_all_reduce, the_others_end_when_a_rank_is_killed) {
  NEEDS_RANKS(4, GetParam());
  process leader(engine(endless + on_ranks(4, GetParam())));
  leader.wait_for_output("ready in");
  kill(number_after("rank 2 is process ", leader.err()), SIGKILL);
  const outcome result = leader.wait();
  EXPECT_EQ(result.status, 1);
  for (const std::string rank : {"0", "1", "3"}) {
    EXPECT_THAT(result.err, ContainsRegex("rank " + rank + ": [^\n]*during [^\n]*(step [0-9]+|start-up)"));
  }
  if (std::string(GetParam()) == "custom") {  // NCCL may notice first, and fail a call
    EXPECT_EQ(occurrences("lost rank 2", result.err), 3) << result;
  }
  EXPECT_EQ(kill(-leader.id(), 0), -1) << "a process is left";
}

TEST_P(with_each_all_reduce, the_others_end_when_rank_0_is_killed) {
  NEEDS_RANKS(4, GetParam());
  ASSERT_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
  process leader(engine(endless + on_ranks(4, GetParam())));
  leader.wait_for_output("ready in");
  kill(leader.id(), SIGKILL);
  EXPECT_EQ(leader.wait().status, 128 + SIGKILL);
  for (const std::string rank : {"1", "2", "3"}) {
    int status = 0;
    ASSERT_GT(waitpid(number_after("rank " + rank + " is process ", leader.err()), &status, 0), 0);
    EXPECT_EQ(WEXITSTATUS(status), 1);
    EXPECT_THAT(leader.err(), ContainsRegex("rank " + rank + ": [^\n]*during [^\n]*(step [0-9]+|start-up)"));
  }
}

TEST(ranks, nccl_starts_when_only_some_ranks_share_a_gpu) {
  if (!on_emulator()) GTEST_SKIP() << "only the emulator's number of GPUs can be chosen";
  NEEDS_RANKS(4, "nccl");
  // With one host id, only NCCL_MULTI_RANK_GPU_ENABLE lets ranks 0 and 3 share, as from NCCL 2.30.
  const outcome result =
      run(engine(command{"--prompt", "a", "--max-tokens", "1", "--eager"} + on_ranks(4, "nccl")),
          {{"MEDUSA_EMULATOR_DEVICES", "3"}, {"NCCL_HOSTID", "one"}});
  EXPECT_EQ(result.status, 0) << result;
}

TEST(ranks, an_idle_server_notices_a_lost_rank) {
  process leader(engine(command{"--port", "0"} + on_ranks(2, "custom")));
  leader.wait_for_output("listening on");
  kill(number_after("rank 1 is process ", leader.err()), SIGKILL);
  const outcome result = leader.wait();
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.err, HasSubstr("lost rank 1 during the wait for step 1"));
}

TEST(ranks, different_settings_end_both_ranks) {
  const std::string address = free_loopback_address();
  process follower(engine(endless + as_rank(1, "custom", address) + command{"--batch-sizes", "1,8"}));
  const outcome leader = run(engine(endless + as_rank(0, "custom", address)));
  EXPECT_EQ(leader.status, 1);
  EXPECT_THAT(leader.err, HasSubstr("lost rank 1 during stage decode-graphs"));
  EXPECT_THAT(follower.wait().err, HasSubstr("batch-sizes is \"1,8\" here, but \"1,2,4,8\" on rank 0"));
}

TEST(ranks, a_rank_that_never_comes_is_named) {
  const command briefly = {"--rendezvous-timeout", "1"};
  process follower(engine(as_rank(1, "custom", free_loopback_address()) + briefly));
  EXPECT_THAT(follower.wait().err, HasSubstr("rank 0 did not answer"));
  EXPECT_THAT(run(engine(as_rank(0, "custom", free_loopback_address()) + briefly)).err,
              HasSubstr("rank 1 did not come"));
}

}  // namespace
}  // namespace medusa::testing
