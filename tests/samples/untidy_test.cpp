// Capture raises no false alarm about the samples, on a driver whose fresh memory holds random bytes.
#include <gmock/gmock.h>

#include "tests/samples/engine.hpp"
#include "tests/support/files.hpp"

namespace medusa::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

const environment untidy = {{"MEDUSA_EMULATOR_UNTIDY", "1"}};
const command work = {"--workload", "50", "--width", "64", "--json"};

class untidy_driver : public ::testing::Test {
 protected:
  // Returns what capture printed.
  std::string capture(const command& program) {
    write_file(folder_ / "starts", "");
    const command counting = {"sh", "-c", R"(echo start >> "$0" && exec "$@")", folder_ / "starts"};
    const outcome result =
        run(command{built("bin/medusa"), "capture", "-o", folder_ / "archive", "--"} + counting + program,
            untidy);
    EXPECT_EQ(result.status, 0) << result;
    EXPECT_THAT(result.err, Not(HasSubstr("warning")));
    EXPECT_THAT(result.err, Not(HasSubstr("always runs")));
    EXPECT_LE(occurrences("start\n", read_file(folder_ / "starts")), 3) << result;
    return result.err;
  }

  outcome restore(const command& program) {
    return run(command{built("bin/medusa"), "run", folder_ / "archive", "--strict", "--"} + program, untidy);
  }

  void expect_the_engine_to_restore(const command& options, int ranks) {
    const std::string graphs = std::to_string(4 * ranks);
    EXPECT_THAT(capture(engine(options)),
                HasSubstr("answers reached " + graphs + " of " + graphs + " graphs"));
    const json restored = report_of(restore(engine(options)));
    EXPECT_THAT(restored_stages(restored), ElementsAre("kv-profile", "decode-graphs"));
    EXPECT_THAT(restored.at("captured_late"), IsEmpty());
    EXPECT_EQ(tokens_of(restored), tokens_of(report_of(run(engine(options), untidy))));
  }

  temporary_folder folder_;
};

TEST_F(untidy_driver, the_engine_restores_every_graph) { expect_the_engine_to_restore(work, 1); }

TEST_F(untidy_driver, the_engine_answers_with_the_smallest_context_and_without_graphs) {
  const command smallest = {"--port", "0", "--width", "64", "--context", "2", "--profile-tokens", "1"};
  EXPECT_THAT(capture(engine(smallest)), HasSubstr("5 answers agreed"));
  EXPECT_THAT(capture(engine(work + command{"--eager"})), HasSubstr("1 answer agreed"));
}

class untidy_ranks : public untidy_driver, public ::testing::WithParamInterface<const char*> {
 protected:
  void SetUp() override { NEEDS_RANKS(2, GetParam()); }
};
INSTANTIATE_TEST_SUITE_P(all, untidy_ranks, ::testing::Values("custom", "nccl"),
                         [](const auto& test) { return test.param; });

TEST_P(untidy_ranks, the_engine_restores_every_graph) {
  expect_the_engine_to_restore(work + on_ranks(2, GetParam()), 2);
}

TEST_P(untidy_ranks, the_all_reduce_benchmark_restores_every_graph) {
  const command benchmark = {built("bin/medusa-sample-all-reduce"), GetParam(), "2", "1", "8", "4096"};
  capture(benchmark);
  const outcome restored = restore(benchmark);  // which checks its own sums
  EXPECT_EQ(restored.status, 0) << restored;
  EXPECT_EQ(occurrences("\"restored\": true", restored.out), 2) << restored;
}

}  // namespace
}  // namespace medusa::testing
