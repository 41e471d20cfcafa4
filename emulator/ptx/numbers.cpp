#include "emulator/ptx/numbers.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace medusa::emulator::ptx {
namespace {

struct layout {
  int exponent_bits;
  int fraction_bits;
  bool has_infinity = true;
  int padding = 0;  // zero bits below the fraction

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] u64 sign() const { return u64{1} << (exponent_bits + fraction_bits); }
  [[nodiscard]] u64 smallest_normal() const { return u64{1} << fraction_bits; }
  [[nodiscard]] u64 largest() const { return has_infinity ? sign() - smallest_normal() - 1 : sign() - 2; }
};

layout layout_of(type format) {
  switch (format) {
    case type::f16: return {5, 10};
    case type::bf16: return {8, 7};
    case type::tf32: return {8, 10, true, 13};
    case type::e4m3: return {4, 3, false};
    case type::e5m2: return {5, 2};
    case type::f64: return {11, 52};
    default: return {8, 23};
  }
}

bool rounds_up(rounding mode, bool negative, bool odd, bool half, bool rest) {
  switch (mode) {
    case rounding::nearest: return half && (rest || odd);
    case rounding::away: return half;
    case rounding::down: return negative && (half || rest);
    case rounding::up: return !negative && (half || rest);
    default: return false;
  }
}

// The encoding, without its sign, of significand * 2^exponent.
u64 round_magnitude(u64 significand, int exponent, bool negative, const layout& format,
                    const modifiers& mode) {
  if (significand == 0) return 0;
  const int leading = std::countl_zero(significand);
  significand <<= leading;
  const int biased = exponent + 63 - leading + format.bias();
  const int dropped = 63 - format.fraction_bits + std::max(0, 1 - biased);
  u64 kept = dropped < 64 ? significand >> dropped : 0;
  const bool half = dropped <= 64 && (significand >> (dropped - 1) & 1) != 0;
  const bool rest = (significand & low_bits(dropped - 1)) != 0;
  kept += rounds_up(mode.round, negative, (kept & 1) != 0, half, rest) ? 1 : 0;
  // The hidden bit adds one to the exponent, and so does a carry out of the fraction.
  const u64 encoded = (static_cast<u64>(std::max(biased - 1, 0)) << format.fraction_bits) + kept;
  if (encoded <= format.largest()) return mode.flush && encoded < format.smallest_normal() ? 0 : encoded;
  const bool to_infinity = !mode.finite && rounds_up(mode.round, negative, true, true, true);
  return format.largest() + (to_infinity ? 1 : 0);
}

}  // namespace

bool is_subnormal(u64 bits, type format) {
  const layout shape = layout_of(format);
  const u64 magnitude = bits & (shape.sign() - 1);
  return magnitude != 0 && magnitude < shape.smallest_normal();
}

double to_double(u64 bits, type format, bool flush) {
  const layout shape = layout_of(format);
  if (flush && is_subnormal(bits, format)) bits &= shape.sign();
  if (format == type::f64) return std::bit_cast<double>(bits);
  if (format == type::f32) return std::bit_cast<float>(static_cast<u32>(bits));
  if (format == type::bf16) return std::bit_cast<float>(static_cast<u32>(bits << 16));
  const u64 magnitude = bits & (shape.sign() - 1);
  const int biased = static_cast<int>(magnitude >> shape.fraction_bits);
  const u64 significand =
      (magnitude & (shape.smallest_normal() - 1)) | (biased != 0 ? shape.smallest_normal() : 0);
  double number =
      std::ldexp(static_cast<double>(significand), std::max(biased, 1) - shape.bias() - shape.fraction_bits);
  if (magnitude > shape.largest()) {
    const bool infinite = shape.has_infinity && magnitude == shape.largest() + 1;
    number = infinite ? std::numeric_limits<double>::infinity() : std::numeric_limits<double>::quiet_NaN();
  }
  return (bits & shape.sign()) != 0 ? -number : number;
}

u64 from_double(double number, type format, const modifiers& mode) {
  const layout shape = layout_of(format);
  if (mode.saturate) number = number > 0 ? std::min(number, 1.0) : 0;
  if (std::isnan(number))
    return format == type::f64 ? 0xfff8000000000000 : (shape.sign() - 1) << shape.padding;
  const bool negative = std::signbit(number);
  if (mode.relu && negative) return 0;
  const u64 bits = std::bit_cast<u64>(number);
  const int biased = static_cast<int>(bits >> 52 & 0x7ff);
  const u64 significand = (bits & low_bits(52)) | (biased != 0 ? u64{1} << 52 : 0);
  const u64 magnitude = std::isinf(number)
                            ? shape.largest() + (mode.finite ? 0 : 1)
                            : round_magnitude(significand, std::max(biased, 1) - 1075, negative, shape, mode);
  return (magnitude | (negative ? shape.sign() : 0)) << shape.padding;
}

u64 from_integer(u64 magnitude, bool negative, type format, const modifiers& mode) {
  if (mode.saturate) return from_double(negative || magnitude == 0 ? 0 : 1, format, mode);
  const layout shape = layout_of(format);
  return round_magnitude(magnitude, 0, negative, shape, mode) | (negative ? shape.sign() : 0);
}

double float_extreme(double a, double b, bool larger) {
  if (std::isnan(a)) return b;
  if (std::isnan(b)) return a;
  const bool a_is_below = a < b || (a == b && std::signbit(a));
  return a_is_below == larger ? b : a;
}

}  // namespace medusa::emulator::ptx
