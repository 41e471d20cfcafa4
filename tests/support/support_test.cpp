// Tests of the product's support/ layer.

#include <gtest/gtest.h>

#include <bitset>
#include <random>

#include "support/error.hpp"
#include "support/range_set.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"
#include "support/versioned_cache.hpp"

namespace medusa {
namespace {

TEST(range_set, agrees_with_a_bitmap) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  range_set set;
  std::bitset<256> expected;
  for (int step = 0; step < 2000; ++step) {
    const range changed{random() % 200, random() % 40};
    const bool adds = random() % 2 == 0;
    adds ? set.add(changed) : set.remove(changed);
    for (std::uint64_t address = changed.address; address < changed.end(); ++address)
      expected[address] = adds;

    const range window{random() % 200, random() % 56};
    std::uint64_t seen = 0;
    for (const bool inside : {true, false}) {
      for (const range& part : inside ? set.inside(window) : set.outside(window)) {
        for (std::uint64_t address = part.address; address < part.end(); ++address, ++seen)
          ASSERT_EQ(expected[address], inside);
        ASSERT_TRUE(part.end() == window.end() || expected[part.end()] != inside);
      }
    }
    ASSERT_EQ(seen, window.size);
  }
}

TEST(text, stays_on_one_line_and_cannot_steer_a_terminal) {
  EXPECT_EQ(printable("größe 大 🙂"), "größe 大 🙂");
  EXPECT_EQ(printable("a\n\x1b[2J\x7f"), R"(a\x0a\x1b[2J\x7f)");
  EXPECT_EQ(printable("\xc2\x9b\xe2\x82"), R"(\xc2\x9b\xe2\x82)");
  EXPECT_EQ(in_quotes(std::string(1000, 'x')).size(), 245U);
  EXPECT_EQ(size_text(1) + ' ' + size_text(3 << 19), "1 byte 1.5 MiB");
}

TEST(versioned_cache, asks_again_after_a_failure_or_another_version) {
  versioned_cache<int, int> cache;
  int asked = 0;
  const auto ask = [&] { return ++asked; };
  EXPECT_THROW(static_cast<void>(cache.get(1, 10, []() -> int { fail("refused"); })), error);
  EXPECT_EQ(cache.get(1, 10, ask), 1);
  EXPECT_EQ(cache.get(1, 20, ask), 2);
  EXPECT_EQ(cache.get(1, 10, ask), 1);
  EXPECT_EQ(cache.get(2, 20, ask), 3);
  EXPECT_EQ(cache.get(2, 10, ask), 4);
}

TEST(settings, numbers_are_whole_or_refused) {
  constexpr const char* name = "MEDUSA_TEST_NUMBER";
  const auto number = [&](const char* text) {
    setenv(name, text, 1);
    return settings::number(name, 7);
  };
  EXPECT_EQ(number(""), 7U);
  EXPECT_EQ(number("0x2F"), 47U);
  EXPECT_EQ(number("4T"), 4ULL << 40);
  for (const char* bad : {"-1", "1.5", "12 ", "G", "0x", "99999999999T", "1GB"})
    EXPECT_THROW(number(bad), error) << bad;
}

}  // namespace
}  // namespace medusa
