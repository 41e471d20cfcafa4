// The live experiments on a server that the user brings.
#include <fmt/core.h>

#include <csignal>
#include <sstream>

#include "evaluation/simulation/profile.hpp"
#include "tests/evaluation/helpers.hpp"

namespace medusa::eval {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

class Live : public ::testing::Test {
 protected:
  Live() { testing::write_file(folder_ / "log", ""); }

  // The shell stays, so that the server is not the process that was started.
  [[nodiscard]] testing::command serving(const char* mode, const char* answer = "a",
                                         double loading = 0) const {
    return {"--command", fmt::format("{}=python3 -S '{}' {{port}} {{gpu}} '{}' {} {}; true", mode,
                                     MEDUSA_FAKE_SERVER, folder_ / "log", answer, loading)};
  }

  [[nodiscard]] testing::command ttft(const std::string& rows) const {
    testing::write_file(folder_ / "qps3.csv", "arrival_s,prompt_tokens,output_tokens\n" + rows);
    return medusa_eval({"ttft", "-o", folder_.path(), "--trace", folder_ / "qps3.csv", "--poll", "0.05"});
  }

  [[nodiscard]] cells requests(std::string_view column) const {
    return column_of(folder_ / "ttft/requests.csv", column);
  }
  [[nodiscard]] std::string log() const { return testing::read_file(folder_ / "log"); }

  void TearDown() override {
    std::istringstream lines(log());
    for (std::string line; std::getline(lines, line);) {
      if (std::isdigit(line.front()) == 0) continue;
      EXPECT_FALSE(std::filesystem::exists("/proc/" + line.substr(0, line.find(' ')))) << "a server is left";
    }
  }

  testing::temporary_folder folder_;
};

TEST_F(Live, TtftScalesOutAndCountsFromThePlannedArrival) {
  const testing::outcome result = testing::run(
      ttft("0,4,3\n0,4,3\n0,4,3\n0,4,3\n0,4,3\n") + serving("sync", "a", 0.3) +
      testing::command{"--slots", "2", "--in-flight", "2", "--gpu", "x", "--gpu", "y", "--seed", "5"});
  ASSERT_EQ(result.status, 0) << result;
  EXPECT_THAT(result.out, HasSubstr("with_cuda_graph: not run"));
  EXPECT_THAT(requests("slot"), ElementsAre("0", "0", "1", "1", "0"));
  EXPECT_THAT(requests("started_worker"), ElementsAre("true", "false", "true", "false", "false"));
  EXPECT_THAT(requests("tokens"), Each("3"));
  EXPECT_THAT(requests("seed"), Each("5"));
  EXPECT_THAT(requests("medusa_version"), Each(MEDUSA_VERSION));
  for (const std::string& seconds : requests("ttft_s")) EXPECT_GE(std::stod(seconds), 0.3);
  EXPECT_THAT(log(), ::testing::AllOf(HasSubstr(" x\n"), HasSubstr(" y\n")));
  EXPECT_EQ(read_results({folder_ / "ttft"}).series.size(), 1U);
}

TEST_F(Live, ARunKeepsEveryLoadAndRemovesOnlyItsOwnKindOfFile) {
  std::filesystem::create_directory(folder_ / "ttft");
  testing::write_file(folder_ / "ttft/comparison.csv", "stale");
  testing::write_file(folder_ / "ttft/my-table.csv", "mine");
  const std::string other = "arrival_s,prompt_tokens,output_tokens\n0,7,2\n";
  testing::write_file(folder_ / "other-qps3.csv", other);
  const testing::outcome result = testing::run(ttft("0,4,2\n") + serving("sync") +
                                               testing::command{"--trace", folder_ / "other-qps3.csv"});
  ASSERT_EQ(result.status, 0) << result;
  EXPECT_FALSE(std::filesystem::exists(folder_ / "ttft/comparison.csv"));
  EXPECT_EQ(testing::read_file(folder_ / "ttft/my-table.csv"), "mine");
  EXPECT_THAT(column_of(folder_ / "ttft/trace-qps3.csv", "prompt_tokens"), ElementsAre("4"));
  EXPECT_EQ(testing::read_file(folder_ / "ttft/trace-qps3+.csv"), other);
}

TEST_F(Live, FailedRequestsAreCountedWithTheirCause) {
  const testing::outcome result =
      testing::run(ttft("0,4,13\n0,4,14\n0,4,15\n0,4,2\n0,4,2\n0,4,2\n0,4,2\n") + serving("sync"));
  ASSERT_EQ(result.status, 0) << result;
  EXPECT_THAT(requests("error"), ElementsAre(HasSubstr("status 500"), "the stream ended early",
                                             HasSubstr("out of memory"), "", "", "", ""));
  const ttft_series series = read_results({folder_ / "ttft/requests.csv"}).series.at(0);
  EXPECT_EQ(series.count, 7U);
  EXPECT_EQ(series.failed, 3U);
  EXPECT_EQ(series.p50, series.samples.back());
  EXPECT_EQ(series.p99, std::nullopt);
}

TEST_F(Live, AServerThatDiesOrHangsFailsItsRequests) {
  const testing::outcome result =
      testing::run(ttft("0,4,2\n") + testing::command{"--command", "sync=echo no {port}; exit 3", "--command",
                                                      "async=sleep 600 # {port}", "--timeout", "1"});
  EXPECT_EQ(result.status, 1) << result;
  EXPECT_THAT(requests("error"), ElementsAre(HasSubstr("status 3 before it was ready; it printed: no"),
                                             HasSubstr("did not answer /health")));
}

TEST_F(Live, PrespawnedServersLoadOnlyWhenNeeded) {
  const testing::command prespawn{"--prespawn", "--spares", "1", "--slots", "2"};
  const testing::outcome result =
      testing::run(ttft("0,4,2\n") + prespawn + serving("sync") + testing::command{"--repeats", "2"});
  ASSERT_EQ(result.status, 0) << result;
  EXPECT_THAT(log(), ::testing::MatchesRegex("(([0-9]+ [^\n]+\n){2}released\n){2}"));
  EXPECT_THAT(requests("repeat"), ElementsAre("1", "2"));
  EXPECT_THAT(testing::run(ttft("0,4,2\n") + prespawn + serving("sync", "impatient")).err,
              HasSubstr("cannot be pre-spawned"));
}

TEST_F(Live, CtrlCKeepsTheResultsAndStopsEveryServer) {
  testing::process running(ttft("0,4,2\n0,4,99\n500,4,2\n") + serving("sync") + serving("async"));
  running.wait_for_output("1 ended");  // a progress line
  kill(running.id(), SIGINT);
  const testing::outcome result = running.wait();
  EXPECT_EQ(result.status, 128 + SIGINT) << result;
  EXPECT_THAT(requests("status"), ElementsAre("ok", "interrupted", "interrupted"));
  EXPECT_FALSE(read_results({folder_ / "ttft"}).series.at(0).complete);
}

// The stand-in for the engine logs how it was started, and serves only once capture is over.
TEST_F(Live, AStockEngineGetsACommandForEachMode) {
  testing::write_file(folder_ / "vllm",
                      fmt::format("#!/bin/sh\n[ -z \"$MEDUSA_JOURNAL\" ] || exit 0\n"
                                  "echo \"[$MEDUSA_DISABLE${{MEDUSA_STRICT:+strict}}] $*\" >>'{1}'\n"
                                  "while [ \"$1\" != --port ]; do shift; done\n"
                                  "exec python3 -S '{0}' \"$2\" 0 '{1}' a 0\n",
                                  MEDUSA_FAKE_SERVER, folder_ / "log"));
  std::filesystem::permissions(folder_ / "vllm", std::filesystem::perms::owner_all);
  const testing::outcome result =
      testing::run(testing::command{"sh", "-c", "PATH=$0:$PATH exec \"$@\"", folder_.path()} +
                   medusa_eval({"--engine", "vllm", "--model", "my model", "-o", folder_.path(), "--repeats",
                                "1", "--", "--dtype", "a;b"}));
  ASSERT_EQ(result.status, 0) << result;
  const std::string serve = " serve my model --dtype a;b --host 127.0.0.1 --port [0-9]+";
  const std::string next = "\n[^\n]+\n";
  EXPECT_THAT(log(), ::testing::MatchesRegex("\\[]" + serve + next + "\\[1]" + serve + next + "\\[]" + serve +
                                             " --enforce-eager" + next + "\\[strict]" + serve + next));
  EXPECT_THAT(testing::run(medusa_eval({"--engine", "vllm"})).err, HasSubstr("--engine needs --model"));
  EXPECT_THAT(testing::run(medusa_eval({"--engine", "tgi"})).err, HasSubstr("must be vllm or sglang"));
}

TEST_F(Live, StartupFailsOnlyIfRestoredAnswersDiffer) {
  const testing::command startup =
      medusa_eval({"startup", "-o", folder_.path(), "--repeats", "1"}) + serving("sync");
  testing::outcome result = testing::run(startup + serving("async", "b") + serving("with_cuda_graph"));
  EXPECT_EQ(result.status, 0) << result;
  EXPECT_THAT(column_of(folder_ / "startup/loading-table.csv", "answers"),
              ElementsAre("the reference", "DIFFER from sync", "same as sync"));
  EXPECT_EQ(load_profile(folder_ / "profile.json").lacks("async"), "");

  result = testing::run(startup + serving("with_cuda_graph", "b"));
  EXPECT_EQ(result.status, 1) << result;
  EXPECT_THAT(result.err, HasSubstr("with_cuda_graph answers \"The capital of France is\" with \"bbb"));
}

}  // namespace
}  // namespace medusa::eval
