// Seeded operands that favour the edges of every integer and floating-point format.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

namespace medusa::testing {

inline std::vector<std::uint64_t> awkward_words(std::size_t count) {
  // clang-format off
  constexpr std::uint64_t edges[] = {
      0, 1, 2, 31, 32, 33, 63, 64, 0x7f, 0x80, 0x7fff, 0x8000, 0xffff, 0x3c003c00, 0x7c00fc00, 0x7bff0400,
      0x7fffffff, 0x80000000, 0x80000001, 0xffffffff, 0x007fffff, 0x00800000, 0x3f800000, 0xbf800000, 0x3f808000,
      0x3f818000, 0x3f801000, 0x40200000, 0x33000000, 0x387fe000, 0x477ff000, 0x7f7fffff, 0x7f800000, 0xff800000,
      0x7fc00001, 0x3ff0000010000000, 0x7ff0000000000000, 0x7fffffffffffffff, 0x8000000000000000,
      0xffffffffffffffff};
  // clang-format on
  std::mt19937_64 random(count);
  std::vector<std::uint64_t> words(count);
  for (std::uint64_t& word : words) {
    word = random();
    switch (random() % 4) {
      case 0: word = edges[word % std::size(edges)]; break;
      case 1: word >>= random() % 64; break;
      case 2:  // of moderate size, as a double and as a float
        word = (word & 0x800fffff807fffff) | (1000 + random() % 50) << 52 | (100 + random() % 50) << 23;
        break;
      default: break;
    }
  }
  return words;
}

}  // namespace medusa::testing
