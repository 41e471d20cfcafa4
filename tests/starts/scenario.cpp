#include "tests/starts/scenario.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

namespace medusa::testing {
namespace {

constexpr const char* variant_variable = "MEDUSA_TEST_VARIANT";

std::vector<std::string> lines_with(const std::string& text, const std::string& part) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    if (line.find(part) != std::string::npos) lines.push_back(line);
  }
  return lines;
}

std::string results_in(const std::string& out) {
  std::map<std::string, std::string> by_rank;
  for (const std::string& line : lines_with(out, "result "))
    by_rank[line.substr(0, line.find(':'))] += line + '\n';
  std::string results;
  for (const auto& [rank, lines] : by_rank) results += lines;
  return results;
}

std::string stages_in(const std::string& report) {
  std::string text;
  const nlohmann::json whole = nlohmann::json::parse(report);
  for (const nlohmann::json& rank : whole.at("ranks")) {
    std::string separator = text.empty() ? "" : " | ";
    for (const nlohmann::json& stage : rank.at("stages")) {
      text += std::exchange(separator, ",") +
              stage.at(stage.at("outcome") == "miss" ? "reason" : "outcome").get<std::string>();
    }
  }
  return text;
}

}  // namespace

scenario::scenario(const script& run) {
  if (const char* variant = std::getenv(variant_variable)) {
    std::filesystem::remove(folder.path());
    std::fflush(stdout);
    static program child(variant);
    run(child);
    std::exit(child.finish());
  }
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  engine = {std::filesystem::read_symlink("/proc/self/exe"),
            std::string("--gtest_filter=") + test.test_suite_name() + '.' + test.name()};
}

start scenario::launch(const command& prefix, const std::string& variant) {
  environment all = changes;
  all[variant_variable] = variant;
  all["GTEST_OUTPUT"] = std::nullopt;
  start result{run(prefix + engine, all)};
  result.results = results_in(result.out);
  return result;
}

start scenario::normal(const std::string& variant) { return launch({}, variant); }

start scenario::capture(const std::string& variant) {
  return launch(command{medusa, "capture", "-o", archive} + options + command{"--"}, variant);
}

start scenario::verify(const std::string& variant) {
  return launch({medusa, "verify", archive, "--"}, variant);
}

start scenario::restore(const std::string& variant) {
  const temporary_folder reports;
  const std::string report = reports / "report.json";
  start result =
      launch(command{medusa, "run", archive, "--report", report} + options + command{"--"}, variant);
  if (std::filesystem::exists(report)) result.stages = stages_in(read_file(report));
  return result;
}

start scenario::expect_stages(const std::string& stages, const std::string& variant) {
  SCOPED_TRACE("variant \"" + variant + '"');
  const start expected = normal(variant);
  start actual = restore(variant);
  EXPECT_EQ(expected.status, 0) << expected;
  EXPECT_EQ(actual.status, 0) << actual;
  EXPECT_NE(expected.results, "");
  EXPECT_EQ(actual.results, expected.results);
  EXPECT_EQ(actual.stages, stages) << actual.err;
  return actual;
}

start scenario::expect_miss(const std::string& stages, const std::string& text, const std::string& variant) {
  start actual = expect_stages(stages, variant);
  EXPECT_THAT(lines_with(actual.err, " runs normally: "), ::testing::ElementsAre(HasSubstr(text))) << variant;
  return actual;
}

start scenario::expect_captured(const std::string& variant) {
  start result = capture(variant);
  EXPECT_EQ(result.status, 0) << variant << '\n' << result;
  return result;
}

void scenario::expect_restored(const std::string& variant) {
  EXPECT_THAT(expect_captured(variant).err, Not(HasSubstr("warning"))) << variant;
  expect_stages("restored", variant);
}

void scenario::expect_always_runs(const std::string& reason, const std::string& variant) {
  const start captured = expect_captured(variant);
  EXPECT_THAT(captured.out + captured.err, HasSubstr(reason)) << variant;
  EXPECT_THAT(expect_stages("always_runs,restored", variant).err, Not(HasSubstr("runs normally")));
}

void add_plain_stage(program& engine) {
  const CUdeviceptr out = engine.buffer(5, 12'345);
  engine.stage("plain", [&] { engine.put("plain", [&] { engine.mix(out, out); }); });
  engine.run("plain");
  engine.show(out);
}

}  // namespace medusa::testing
