#include "restore/reporting/wording.hpp"

#include <gmock/gmock.h>

#include "support/scope_exit.hpp"

namespace medusa {
namespace {

TEST(wording, every_reason_ends_with_something_to_do) {
#define MEDUSA_REASON(name) reason::name,
  for (const reason why : {MEDUSA_MISS_REASONS(MEDUSA_REASON)}) {
    EXPECT_THAT(miss(why, "it differs").message(),
                testing::MatchesRegex("it differs\\. .*(`medusa [a-z]+.*`|Call |give ).*\\."))
        << code_of(why);
  }
#undef MEDUSA_REASON
}

TEST(wording, the_program_may_reword_a_cause_and_the_remedy_stays) {
  const miss plain(reason::config_changed, "it differs");
  const scope_exit undo([] { set_rewording(nullptr); });
  set_rewording([](const char* facts) -> const char* {
    EXPECT_STREQ(facts, R"({"cause":"it differs","config":[["size",null,"4"]],"reason":"config_changed"})");
    return "--size is new";
  });
  EXPECT_EQ(reworded(plain, {{"size", std::nullopt, "4"}}).message(),
            "--size is new. Undo the change, or run `medusa capture` again.");
  set_rewording([](const char*) -> const char* { return nullptr; });
  EXPECT_EQ(reworded(plain).message(), plain.message());
}

}  // namespace
}  // namespace medusa
