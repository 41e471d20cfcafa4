// The sample engine under Medusa: restored starts against normal ones.
#include <gmock/gmock.h>

#include <csignal>

#include "tests/samples/engine.hpp"

namespace medusa::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

const command long_work = {"--workload", "200", "--width", "64", "--json"};
const command short_work = {"--workload", "50", "--width", "64", "--json"};
const std::vector<std::string> both_stages = {"kv-profile", "decode-graphs"};
const environment log_calls = {{"MEDUSA_EMULATOR_CALL_LOG", "/dev/stderr"}};

command capturing(const std::string& archive) {
  return {built("bin/medusa"), "capture", "-o", archive, "--"};
}
command restoring(const std::string& archive) { return {built("bin/medusa"), "run", archive, "--"}; }

environment with_fault(const std::string& archive, environment fault) {
  fault["LD_PRELOAD"] = built("libexec/tests/libsample_faults.so") + ":" + built("lib/libmedusa.so");
  fault["MEDUSA_ARCHIVE"] = archive;
  return fault;
}

std::vector<std::vector<int>> normal_tokens(const command& options) {
  return tokens_of(report_of(run(engine(options))));
}

// Rank 0 says that it is ready once all ranks are, and before it sends them a step.
int calls_at_start(const std::string& function, const outcome& logged) {
  return occurrences(" " + function + "\n", logged.err.substr(0, logged.err.find(": ready in ")));
}

class archived : public ::testing::Test {
 protected:
  std::string capture(const command& options, const std::string& name = "engine.medusa") {
    const outcome result = run(capturing(folder_ / name) + engine(options));
    EXPECT_EQ(result.status, 0) << result;
    EXPECT_THAT(result.err, Not(HasSubstr("warning")));
    return folder_ / name;
  }

  temporary_folder folder_;
};

using one_rank = archived;

TEST_F(one_rank, a_restored_start_gives_the_same_tokens) {
  const json restored = report_of(run(restoring(capture(long_work)) + engine(long_work)));
  EXPECT_EQ(restored_stages(restored), both_stages);
  EXPECT_THAT(restored.at("captured_late"), IsEmpty());
  EXPECT_EQ(restored.at("graph_steps").size(), 4);
  EXPECT_EQ(tokens_of(restored), normal_tokens(long_work));
}

TEST_F(one_rank, restored_stages_capture_and_launch_nothing) {
  if (!on_emulator()) GTEST_SKIP() << "only the emulator logs its calls";
  const outcome normal = run(engine(short_work), log_calls);
  EXPECT_EQ(calls_at_start("cuStreamBeginCapture", normal), 4);
  EXPECT_GT(calls_at_start("cuLaunchKernel", normal), 100);

  const outcome restored = run(restoring(capture(short_work)) + engine(short_work), log_calls);
  EXPECT_EQ(restored_stages(report_of(restored)), both_stages);
  EXPECT_EQ(occurrences(" cuStreamBeginCapture", restored.err), 0);
  EXPECT_GT(occurrences(" cuGraphLaunch\n", restored.err), 0);
  for (const char* launch : {"cuLaunchKernel", "cuLaunchKernelEx", "cuGraphLaunch"}) {
    EXPECT_EQ(calls_at_start(launch, restored), 0) << launch;
  }
}

TEST_F(one_rank, weights_may_load_on_another_thread_in_either_start) {
  const command model = {"--layers",         "4", "--width",  "64", "--batch-sizes", "1,2",
                         "--profile-tokens", "2", "--prompt", "a",  "--prompt",      "bcd",
                         "--max-tokens",     "4", "--json"};
  const command async = model + command{"--async-load"};
  const auto expected = normal_tokens(model);
  for (const command& captured : {model, async}) {
    const std::string archive = capture(captured);
    for (const command& started : {model, async}) {
      const json restored = report_of(run(restoring(archive) + engine(started)));
      EXPECT_EQ(restored_stages(restored), both_stages);
      EXPECT_EQ(tokens_of(restored), expected);
    }
  }
}

TEST_F(one_rank, a_server_s_archive_serves_other_weights_of_its_shape) {
  const command other = short_work + command{"--seed", "1"};
  const json restored = report_of(run(restoring(capture({"--port", "0", "--width", "64"})) + engine(other)));
  EXPECT_EQ(restored_stages(restored), both_stages);
  EXPECT_EQ(tokens_of(restored), normal_tokens(other));
  EXPECT_NE(tokens_of(restored), normal_tokens(short_work));
}

TEST_F(one_rank, a_setting_that_shapes_a_stage_makes_it_run) {
  const std::string archive = capture(short_work);
  for (const auto& [change, stages] : std::vector<std::pair<command, std::vector<std::string>>>{
           {{"--layers", "3"}, {}},
           {{"--context", "255"}, {}},
           {{"--memory-fraction", "0.8"}, {}},
           {{"--batch-sizes", "3,8"}, {"kv-profile"}}}) {
    const json started = report_of(run(restoring(archive) + engine(short_work + change)));
    EXPECT_EQ(restored_stages(started), stages) << change.front();
    EXPECT_EQ(tokens_of(started), normal_tokens(short_work + change)) << change.front();
  }
}

TEST_F(one_rank, a_graph_that_cannot_be_had_is_captured_at_first_use) {
  const environment fault = with_fault(capture(short_work), {{"FAULT_GRAPH", "decode-4"}});
  const json started = report_of(run(engine(short_work), fault));
  EXPECT_EQ(restored_stages(started), both_stages);
  EXPECT_THAT(started.at("captured_late"), ElementsAre(4));
  EXPECT_EQ(tokens_of(started), normal_tokens(short_work));
}

class several_ranks : public archived, public ::testing::WithParamInterface<std::tuple<int, const char*>> {};
INSTANTIATE_TEST_SUITE_P(all, several_ranks,
                         ::testing::Combine(::testing::Values(2, 4, 8), ::testing::Values("custom", "nccl")),
                         [](const auto& test) {
                           return std::get<1>(test.param) + std::to_string(std::get<0>(test.param));
                         });

TEST_P(several_ranks, restore_and_give_the_same_tokens_without_warming_up) {
  const auto [ranks, all_reduce] = GetParam();
  NEEDS_RANKS(ranks, all_reduce);
  const command options = long_work + on_ranks(ranks, all_reduce);
  const std::string archive = capture(options);
  const json restored = report_of(run(restoring(archive) + engine(options)));
  EXPECT_EQ(restored_stages(restored), both_stages);
  EXPECT_THAT(restored.at("captured_late"), IsEmpty());
  EXPECT_EQ(restored.at("graph_steps").size(), 4);
  EXPECT_GT(restored.at("eager_steps"), 10);
  EXPECT_EQ(tokens_of(restored), normal_tokens(options));
  if (!on_emulator()) return;

  // Each forward pass ends in a copy of its results to the host. NCCL's calls are issued again, so
  // its own launches remain.
  const command one_token =
      engine(command{"--prompt", "a", "--max-tokens", "1", "--width", "64"} + on_ranks(ranks, all_reduce));
  const outcome logged = run(restoring(archive) + one_token, log_calls);
  EXPECT_GE(calls_at_start("cuMemcpyDtoHAsync", run(one_token, log_calls)), 9 * ranks);
  EXPECT_THAT(logged.err, HasSubstr("decode-graphs restored"));
  EXPECT_EQ(calls_at_start("cuMemcpyDtoHAsync", logged), 0);
  if (std::string(all_reduce) == "nccl") return;
  EXPECT_EQ(calls_at_start("cuLaunchKernel", logged), 0);
  EXPECT_EQ(occurrences(" cuStreamBeginCapture", logged.err), 0);
}

class two_ranks : public archived, public ::testing::WithParamInterface<const char*> {
 protected:
  void SetUp() override {
    NEEDS_RANKS(2, GetParam());
    archive_ = capture(work_ + together_);
  }

  // Starts rank 0 from the archive, and rank 1 in its own way. Returns rank 0's report.
  json start(const command& before_rank_1, const environment& of_rank_1 = {}) {
    const std::string address = free_loopback_address();
    process follower(before_rank_1 + engine(work_ + as_rank(1, GetParam(), address)), of_rank_1);
    const outcome leader = run(restoring(archive_) + engine(work_ + as_rank(0, GetParam(), address)));
    rank_1_ = follower.wait();
    EXPECT_EQ(rank_1_.status, 0) << rank_1_;
    return report_of(leader);
  }

  command together_ = on_ranks(2, GetParam());
  command work_ = short_work;
  std::string archive_;
  outcome rank_1_;
};
INSTANTIATE_TEST_SUITE_P(all, two_ranks, ::testing::Values("custom", "nccl"),
                         [](const auto& test) { return test.param; });

TEST_P(two_ranks, both_start_normally_when_one_has_no_good_archive) {
  const auto expected = normal_tokens(work_ + together_);
  ASSERT_EQ(restored_stages(start(restoring(archive_))), both_stages);

  std::string bytes = read_file(archive_);
  write_file(folder_ / "cut", bytes.substr(0, bytes.size() / 2));
  for (std::size_t i = 100; i < bytes.size(); i += 100) bytes[i] ^= 1;
  write_file(folder_ / "damaged", bytes);
  capture(work_ + together_, "another capture");
  for (const char* name : {"cut", "damaged", "missing", "another capture"}) {
    const json started = start(restoring(folder_ / name));
    EXPECT_THAT(restored_stages(started), IsEmpty()) << name;
    EXPECT_EQ(tokens_of(started), expected) << name;
  }
}

TEST_P(two_ranks, a_miss_at_the_second_stage_leaves_all_reduces_right) {
  work_ = work_ + command{"--batch-sizes", "3,8"};
  const json started = start(restoring(archive_));
  EXPECT_THAT(restored_stages(started), ElementsAre("kv-profile"));
  EXPECT_EQ(tokens_of(started), normal_tokens(work_ + together_));
}

TEST_P(two_ranks, both_run_a_stage_whose_restore_fails_on_one) {
  if (!on_emulator()) GTEST_SKIP() << "only the emulator's calls can be made to fail";
  const auto expected = normal_tokens(work_ + together_);
  int misses = 0;
  // NCCL's graphs are built after the vote, where a failure ends the process.
  const int last_call = std::string(GetParam()) == "nccl" ? 4 : 64;
  for (int call = 1; call <= last_call; call += 1 + call / 2) {
    const environment fault = {{"FAULT_STAGE", "decode-graphs"}, {"FAULT_CALL", std::to_string(call)}};
    const json started = start({}, with_fault(archive_, fault));
    EXPECT_EQ(tokens_of(started), expected) << "call " << call;
    if (occurrences("the fault happened", rank_1_.err) == 0) break;
    misses += restored_stages(started) == std::vector<std::string>{"kv-profile"} ? 1 : 0;
  }
  EXPECT_GT(misses, 0);
}

// With a wrong cursor, the new graph would take the table rows of the first restored one.
TEST_P(two_ranks, both_capture_a_graph_that_one_cannot_have) {
  work_ = long_work;
  const json started = start({}, with_fault(archive_, {{"FAULT_GRAPH", "decode-4"}}));
  EXPECT_EQ(restored_stages(started), both_stages);
  EXPECT_THAT(started.at("captured_late"), ElementsAre(4));
  EXPECT_EQ(tokens_of(started), normal_tokens(work_ + together_));
}

TEST_P(two_ranks, a_restored_rank_ends_when_the_other_is_killed) {
  process leader(restoring(archive_) +
                 engine(together_ + command{"--workload", "1000000000", "--width", "64"}));
  leader.wait_for_output("decode-graphs restored");
  kill(number_after("rank 1 is process ", leader.err()), SIGKILL);
  const outcome result = leader.wait();
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.err, ContainsRegex("rank 0: [^\n]*during [^\n]*step [0-9]+"));
  EXPECT_EQ(kill(-leader.id(), 0), -1) << "a process is left";
}

// Runs each command in a new network namespace. A veth pair joins the two, and nothing else.
outcome run_in_two_namespaces(const command& at_10_0_0_1, const command& at_10_0_0_2) {
  const char* script = R"(set -e
      PATH=$PATH:/sbin
      up='ip link set lo up && ip link set $0 up && ip address add $1/24 dev $0 && eval "NCCL_SOCKET_IFNAME=$0 $2"'
      unshare --net sh -c "ip link add far type veth peer name near netns $$ && $up" far 10.0.0.2 "$2" &
      until ip link show near >/dev/null 2>&1; do kill -0 $!; sleep 0.01; done
      sh -c "$up" near 10.0.0.1 "$1"
      wait $!)";
  const auto quoted = [](const command& words) {
    std::string line;
    for (const std::string& word : words) line += " '" + word + "'";
    return line;
  };
  return run({"unshare", "--map-root-user", "--net", "sh", "-c", script, "sh", quoted(at_10_0_0_1),
              quoted(at_10_0_0_2)});
}

using two_hosts = archived;

TEST_F(two_hosts, restore_nccl_graphs_from_one_folder_after_swapping_roles) {
  NEEDS_RANKS(2, "nccl");
  const outcome probe =
      run({"sh", "-c", "PATH=$PATH:/sbin unshare --map-root-user --net ip link add type veth"});
  if (probe.status != 0) GTEST_SKIP() << "this user cannot make network namespaces: " << probe.err;
  const auto rank = [](int number, const char* leader) {
    return engine(short_work + as_rank(number, "nccl", leader));
  };
  const std::string shared = folder_ / "shared/";
  const outcome captured = run_in_two_namespaces(capturing(shared) + rank(0, "10.0.0.1:5000"),
                                                 capturing(shared) + rank(1, "10.0.0.1:5000"));
  ASSERT_EQ(captured.status, 0) << captured;

  const json restored = report_of(run_in_two_namespaces(restoring(shared) + rank(1, "10.0.0.2:5000"),
                                                        restoring(shared) + rank(0, "10.0.0.2:5000")));
  EXPECT_EQ(restored_stages(restored), both_stages);
  EXPECT_THAT(restored.at("captured_late"), IsEmpty());
  EXPECT_EQ(tokens_of(restored), normal_tokens(short_work + on_ranks(2, "nccl")));
}

}  // namespace
}  // namespace medusa::testing
