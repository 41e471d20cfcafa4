// `medusa capture --probe`.

#include <filesystem>

#include "tests/starts/evidence.hpp"

namespace medusa::testing {
namespace {

using ::testing::AllOf;

// Answers one request, which comes as a file in the folder that TEST_FOLDER names.
void serves(program& engine) {
  engine.start();
  const CUdeviceptr out = engine.buffer(1);
  unsigned lost = 0;
  engine.stage("served", [&] {
    lost = engine.is("loses state") ? 1 : 0;
    engine.put("served", [&] { engine.mix(out, out); });
  });
  engine.stage("idle", [&] { engine.put("idle", [&] { engine.mix(out, out, 2); }); });
  const bool is_captured = mode_now() == MEDUSA_MODE_RECORD || mode_now() == MEDUSA_MODE_CHECK;
  MUST(medusa_ready());
  const std::string folder = std::getenv("TEST_FOLDER");
  while (is_captured && !std::filesystem::remove(folder + "/request")) usleep(1000);
  engine.run_undescribed("served");
  unsigned first = 0;
  MUST(cuMemcpyDtoH(&first, out, sizeof first));
  engine.print(std::to_string(first + lost));
  write_file(folder + "/partial", std::to_string(first + lost));
  std::filesystem::rename(folder + "/partial", folder + "/reply");
  if (is_captured) pause();
}

constexpr const char* ask =
    R"(cd "$TEST_FOLDER"; rm -f reply; touch request; until [ -e reply ]; do sleep 0.01; done; cat reply)";

TEST(probe, its_output_is_an_answer_for_the_graphs_that_it_launches) {
  scenario starts(serves);
  starts.changes = {{"TEST_FOLDER", starts.folder.path()}, {"MEDUSA_PROBE", ask}};
  EXPECT_THAT(starts.expect_captured().err,
              AllOf(HasSubstr("in 2 starts"), HasSubstr("the probe's output agreed"),
                    HasSubstr("answers reached 1 of 2 graphs, replays 1 more")));
  starts.expect_stages("restored,restored");
  starts.expect_always_runs(R"(stage "served" always runs: the probe's output differed ("34" and "33"))",
                            "loses state");
}

TEST(probe, one_that_fails_hangs_or_does_not_repeat_fails_the_capture_and_the_old_archive_stays) {
  scenario starts(serves);
  starts.changes = {{"TEST_FOLDER", starts.folder.path()}};
  write_file(starts.archive, "the old archive");
  const auto expect_failure = [&](const command& options, const std::vector<std::string>& parts) {
    starts.options = options;
    const start result = starts.capture();
    EXPECT_NE(result.status, 0) << result;
    for (const std::string& part : parts) EXPECT_THAT(result.err, HasSubstr(part));
    EXPECT_EQ(read_file(starts.archive), "the old archive");
  };
  expect_failure({"--probe", "echo said; echo complained >&2; exit 3"},
                 {"probe: said", "probe: complained", "exited with status 3"});
  expect_failure({"--probe", "echo waiting; sleep 1000", "--timeout", "5"},
                 {"probe: waiting", "had not ended after 5 s"});
  expect_failure({"--probe", "echo id $$"}, {"the probe's output does not repeat"});
  expect_failure({"--probe", "true", "--no-check"}, {"exclude each other"});
}

}  // namespace
}  // namespace medusa::testing
