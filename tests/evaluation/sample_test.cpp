// The live experiments on the sample engine, from capture to the simulation of what was measured.
#include "evaluation/json.hpp"
#include "tests/evaluation/helpers.hpp"

namespace medusa::eval {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::StartsWith;

class Sample : public ::testing::Test {
 protected:
  void measure(const testing::command& arguments, bool has_engine = true) const {
    const testing::command small{"--",  "--layers",         "1",  "--width",   "64", "--batch-sizes",
                                 "1,2", "--profile-tokens", "16", "--context", "128"};
    const testing::outcome result =
        testing::run(medusa_eval(arguments) + testing::command{"-o", folder_.path(), "--repeats", "1"} +
                     (has_engine ? small : testing::command()));
    ASSERT_EQ(result.status, 0) << result;
  }

  [[nodiscard]] cells column(const char* file, const char* name) const {
    return column_of(folder_ / file, name);
  }

  testing::temporary_folder folder_;
  const std::string label_ = testing::on_emulator() ? "emulated on " : "measured on ";
};

TEST_F(Sample, StartupAndDecodeMakeAProfileToSimulate) {
  ASSERT_NO_FATAL_FAILURE(measure({"startup"}));
  EXPECT_THAT(column("startup/loading-table.csv", "answers"),
              ElementsAre("the reference", "same as sync", "same as sync", "same as sync"));
  EXPECT_THAT(column("startup/stages-table.csv", "stage"),
              ::testing::IsSupersetOf({"init_model", "load_weights", "init_kv_cache", "capture_model"}));
  EXPECT_THAT(column("startup/stages-table.csv", "origin"), Each(StartsWith(label_)));
  EXPECT_GT(std::stoi(column("startup/graphs-table.csv", "graph_nodes").at(0)), 0);
  EXPECT_GT(std::stoi(column("startup/graphs-table.csv", "archive_bytes").at(0)), 0);

  ASSERT_NO_FATAL_FAILURE(
      measure({"decode", "--batch-sizes", "1,2", "--prompt-lengths", "4", "--output-lengths", "5"}));
  EXPECT_THAT(column("decode/decode-table.csv", "graphs"), ElementsAre("yes", "yes", "no", "no"));
  EXPECT_THAT(column("decode/engine-latency.csv", "Token_Count"), ElementsAre("5", "5"));
  EXPECT_EQ(read_results({folder_ / "decode/engine-latency.csv"}).rows,
            read_results({folder_ / "decode/engine-latency-table.csv"}).rows);

  const json_document simulated(
      testing::run(medusa_eval({"simulate", "--profile", folder_ / "profile.json", "--qps", "1", "--json"}))
          .out);
  EXPECT_EQ(simulated.list_size("/series"), 4U);
  EXPECT_THAT(*simulated.text("/series/0/origin"), HasSubstr(label_));
}

TEST_F(Sample, TtftServesEveryRequestInAllModes) {
  ASSERT_NO_FATAL_FAILURE(
      measure({"ttft", "--qps", "20", "--requests", "4", "--max-prompt", "4", "--max-output", "2", "--slots",
               "2", "--in-flight", "2", "--poll", "0.1", "--prespawn", "--spares", "1"}));
  EXPECT_EQ(column("ttft/requests.csv", "status"), cells(16, "ok"));
  EXPECT_THAT(column("ttft/requests.csv", "tokens"), Each("2"));
  EXPECT_THAT(column("ttft/ttft-summary.csv", "origin"), Each(StartsWith(label_)));
}

TEST_F(Sample, AllReduceRunsEagerCapturedAndRestored) {
  ASSERT_NO_FATAL_FAILURE(measure({"allreduce", "--ranks", "2", "--sizes", "128"}, false));
  EXPECT_THAT(column("allreduce/allreduce.csv", "backend"),
              ElementsAre("medusa_custom_eager", "medusa_custom_graph", "medusa_custom_restored"));
  const results read = read_results({folder_ / "allreduce"});
  ASSERT_EQ(read.rows.at(&allreduce_sheet).size(), 3U);
  EXPECT_THAT(read.rows.at(&allreduce_sheet).front().back(), StartsWith(label_));
}

}  // namespace
}  // namespace medusa::eval
