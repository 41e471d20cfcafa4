// Floating-point formats. A double holds any of their values exactly.
#pragma once

#include <bit>

#include "emulator/ptx/program.hpp"

namespace medusa::emulator::ptx {

[[nodiscard]] double to_double(u64 bits, type format, bool flush = false);
[[nodiscard]] bool is_subnormal(u64 bits, type format);

// Of the low 16 bits. It has no branch, so loops over it vectorise.
inline float from_half(u32 a) {
  const u32 shifted = (a & 0x7fff) << 13;
  const auto subnormal = std::bit_cast<u32>(static_cast<float>(static_cast<s32>(a & 0x3ff)) * 0x1p-24F);
  const u32 magnitude =
      (a & 0x7c00) == 0 ? subnormal : shifted + ((a & 0x7c00) == 0x7c00 ? 224U << 23 : 112U << 23);
  return std::bit_cast<float>(magnitude | (a & 0x8000) << 16);
}

// Rounds to `format`, with the .ftz, .sat, .relu and .satfinite of `mode`. A NaN becomes the canonical one.
[[nodiscard]] u64 from_double(double number, type format, const modifiers& mode);
[[nodiscard]] u64 from_integer(u64 magnitude, bool negative, type format, const modifiers& mode);

// The larger or smaller, where -0 is below +0 and a NaN loses to a number.
[[nodiscard]] double float_extreme(double a, double b, bool larger);

// Applies `operation(element type, inputs)` to both halves if `mode.as` is a pair, or else once.
template <class Operation>
u64 for_each_element(const modifiers& mode, const u64* x, Operation operation) {
  const type element = element_of(mode.as);
  if (!is_pair(mode.as)) return operation(element, x);
  const std::array<u64, 3> low{x[0] & 0xffff, x[1] & 0xffff, x[2] & 0xffff};
  const std::array<u64, 3> high{x[0] >> 16, x[1] >> 16, x[2] >> 16};
  return (operation(element, low.data()) & 0xffff) | operation(element, high.data()) << 16;
}

}  // namespace medusa::emulator::ptx
