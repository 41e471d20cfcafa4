// The benchmarks run, on shrunk workloads. How fast anything is does not matter here.
#include <gmock/gmock.h>

#include "tests/support/process.hpp"

namespace medusa::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

outcome bench(const command& options) {
  return run(command{built("libexec/tests/medusa-bench"), "--quick"} + options);
}

TEST(benchmarks, every_target_gets_a_labelled_figure_and_a_verdict) {
  // A machine with a GPU may have no NCCL.
  const outcome result = bench(on_emulator() ? command{} : command{"--benchmark_filter=-^nccl"});
  ASSERT_EQ(result.status, 0) << result;
  const auto expect_row = [&](const std::string& what, const std::string& limit, const std::string& verdict) {
    const std::string label = on_emulator() ? "emulated" : "measured on ";
    EXPECT_THAT(result.out, ContainsRegex(what + "[^\n]*( +[0-9]+\\.[0-9]{3}){2} +" + limit + "  " + verdict +
                                          " \\(" + label));
  };
  const std::string judged = "(met|MISSED)";
  expect_row("first launch, 4 graphs / 2", "1.5", judged);
  for (const std::string graphs : {"3", "4", "5", "40"})
    expect_row("all " + graphs + " graphs built / the floor", "1.2", judged);
  for (const char* what : {"time of capture", "memory of capture", "time of restore", "memory of restore"})
    expect_row(what, "11", judged);
  for (const std::string amount : {"20 stages", "200 buffers", "100 rows", "4000 value bytes"}) {
    for (const char* what :
         {"time of capture, ", "memory of capture, ", "time of restore, ", "memory of restore, "})
      expect_row(what + amount, "12", judged);
  }
  if (on_emulator()) {
    expect_row("with NCCL / without", "1.2", judged);
    expect_row("with NCCL / its calls alone", "", "no target");
    expect_row("each of 8 ranks", "1.2", judged);
  }
  expect_row("blocked in 5 stages", "0.25", judged);
  expect_row("nodes, with garbage", "16", judged);
  expect_row("nodes, sample engine", "16", judged);
  expect_row("analysing and writing", "3", judged);
  expect_row("instantiating / without Medusa", "", "no target");
  expect_row("with garbage, all of capture", "", "no target");
  expect_row("routes to a launch", "0", "met");
  expect_row("allocate and free", "1.2", judged);
  expect_row("device memory", "1.02", judged);
  expect_row("host memory of the comparison", "1.1", judged);
  expect_row("/bin/true", "1.2", judged);

  const std::string on_a_gpu = on_emulator() ? "needs a GPU" : judged;
  expect_row("/ 100 ms", "1", on_a_gpu);
  expect_row("the floor, on a GPU", "1.2", on_a_gpu);
  expect_row("replay of a restored graph", "1.005", on_a_gpu);
  expect_row("p99", "1.1", on_a_gpu);
}

TEST(benchmarks, a_filter_chooses_experiments_and_must_match_one) {
  const outcome chosen = bench({"--benchmark_filter=launch_cost"});
  EXPECT_THAT(chosen.out, HasSubstr("routes to a launch"));
  EXPECT_THAT(chosen.out, Not(HasSubstr("/bin/true")));
  EXPECT_EQ(bench({"--benchmark_filter=typo"}).status, 1);
}

}  // namespace
}  // namespace medusa::testing
