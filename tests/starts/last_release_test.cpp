// Archives that the last release wrote. `scripts/test release` builds that release, and names it in a
// variable.

#include "tests/starts/evidence.hpp"

namespace medusa::testing {
namespace {

TEST(last_release, its_archive_restores_and_says_that_no_answers_were_compared) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr in = engine.buffer(1);
    const CUdeviceptr out = engine.buffer(2);
    engine.stage("graphs", [&] {
      const CUdeviceptr own = engine.buffer(3);
      MUST(cuMemcpyAsync(own, in, buffer_bytes, engine.stream));
      engine.fill(engine.global("constant_words"), 4);
      engine.put("graph", [&] {
        engine.mix(out, own);
        engine.mix(out, engine.global("constant_words"));
      });
    });
    add_plain_stage(engine);
    MUST_HOLD(!wants_answers());
    become_ready();
    engine.run("graph");
    engine.show(out);
  });
  const char* release = std::getenv("MEDUSA_LAST_RELEASE");
  if (release == nullptr) GTEST_SKIP() << "`scripts/test release` runs it.";
  const std::string current = std::exchange(starts.medusa, std::string(release) + "/bin/medusa");
  starts.expect_captured();
  starts.medusa = current;
  EXPECT_THAT(starts.expect_stages("restored,restored").err, HasSubstr("no answers were compared"));
  EXPECT_THAT(run({current, "inspect", starts.archive}).out, HasSubstr("no answers were compared"));
  EXPECT_EQ(evidence_of(starts)["level"], "not_recorded");
  EXPECT_EQ(starts.verify().status, 0);
}

}  // namespace
}  // namespace medusa::testing
