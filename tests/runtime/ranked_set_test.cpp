#include "runtime/memory/ranked_set.hpp"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace medusa {
namespace {

TEST(ranked_set, counts_as_a_plain_set_does_while_it_grows_and_shrinks) {
  std::mt19937 random(14);  // NOLINT(bugprone-random-generator-seed): the cases are to repeat
  ranked_set ranked;
  std::set<std::uint64_t> plain;
  std::uint64_t newest = 0;
  for (int step = 0; step < 6000; ++step) {
    const bool is_growing = step / 500 % 2 == 0;
    if (random() % 10 < (is_growing ? 8U : 1U)) {
      ranked.append(newest += 1 + random() % 2);
      plain.insert(newest);
    }
    const std::uint64_t any = random() % (newest + 2);
    const auto member = plain.lower_bound(any);
    ASSERT_EQ(ranked.count_below(any), std::distance(plain.begin(), member));
    const std::uint64_t erased = is_growing || member == plain.end() ? any : *member;
    ranked.erase(erased);
    plain.erase(erased);
    ASSERT_EQ(ranked.size(), plain.size());
  }
}

}  // namespace
}  // namespace medusa
