// `medusa run --timeline`.

#include <csignal>
#include <nlohmann/json.hpp>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

constexpr const char* awkward_name = "a \"stage\"\\\n\xff";

TEST(timeline, is_whole_json_for_all_ranks_of_the_last_start_even_if_they_are_killed) {
  scenario starts([](program& engine) {
    engine.become_ranks(2);
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.stage(awkward_name, [&] { engine.put("graph", [&] { engine.mix(out, out); }); });
    MUST(medusa_ready());
    engine.run("graph");
    engine.gather("", 1);
    if (engine.is("killed")) raise(SIGKILL);
  });
  EXPECT_THAT(starts.expect_captured().err,
              ::testing::ContainsRegex("restored +saved\n[^\n]+until CUDA is used[^\n]+\n[^\n]+until the "
                                       "first stage[^\n]+\n[^\n]+the stages"));
  const std::string path = starts.folder / "trace.json";
  starts.options = {"--timeline", path};
  starts.expect_stages("restored | restored");
  EXPECT_EQ(starts.restore("killed").status, 128 + SIGKILL);

  std::map<std::string, int> counts;
  for (const nlohmann::json& event : nlohmann::json::parse(read_file(path))) {
    const std::string name = event.at("name");
    ++counts[name];
    if (name.starts_with("stage")) {
      EXPECT_EQ(event.at("args").at("result"), "restored");
      EXPECT_GT(event.at("dur"), 0);
    }
  }
  for (const char* name :
       {R"(stage "a "stage"\\x0a\xff")", "build graph \"graph\"", "read and check the archive",
        "agree with the other ranks", "ready", "process_name", "until CUDA is used", "until the first stage",
        "the stages, until ready"}) {
    EXPECT_EQ(counts[name], 2) << name;
  }
  for (const char* name :
       {"put the caches in place", "until CUDA is used, at capture", "the stages, at capture"})
    EXPECT_EQ(counts[name], 1) << name;
}

TEST(timeline, a_path_that_cannot_be_written_does_not_stop_the_start) {
  scenario starts([](program& engine) {
    engine.start();
    add_plain_stage(engine);
  });
  starts.expect_captured();
  starts.options = {"--timeline", starts.folder / "absent/trace.json"};
  EXPECT_THAT(starts.expect_stages("restored").err, HasSubstr("there will be no timeline: cannot open"));
}

}  // namespace
}  // namespace medusa::testing
