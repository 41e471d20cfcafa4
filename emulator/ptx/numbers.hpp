// Floating-point formats. A double holds any of their values exactly.
#pragma once

#include "emulator/ptx/program.hpp"

namespace medusa::emulator::ptx {

[[nodiscard]] double to_double(u64 bits, type format, bool flush = false);
[[nodiscard]] bool is_subnormal(u64 bits, type format);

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
