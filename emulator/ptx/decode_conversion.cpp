// mov and cvt.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "emulator/ptx/decoder.hpp"
#include "emulator/ptx/numbers.hpp"

namespace medusa::emulator::ptx {
namespace {

using fit = decoder::fit;

u64 largest_of(type t) { return low_bits(bits_of(t) - (is_signed(t) ? 1 : 0)); }
s64 smallest_of(type t) { return is_signed(t) ? static_cast<s64>(~largest_of(t)) : 0; }
bool is_negative(u64 bits, type t) { return is_signed(t) && static_cast<s64>(bits) < 0; }

double round_to_integer(double number, rounding mode) {
  switch (mode) {
    case rounding::zero: return std::trunc(number);
    case rounding::down: return std::floor(number);
    case rounding::up: return std::ceil(number);
    default: return std::nearbyint(number);
  }
}

// .ftz applies to whichever side is f32.
double read_float(const modifiers& mode, u64 bits) {
  return to_double(bits, element_of(mode.from), mode.flush && mode.from == type::f32);
}

u64 write_float(modifiers mode, double number) {
  mode.flush = mode.flush && mode.as == type::f32;
  return from_double(number, element_of(mode.as), mode);
}

u64 integer_to_integer(const modifiers& mode, const u64* x) {
  if (!mode.saturate) return x[0];
  if (is_negative(x[0], mode.from))
    return static_cast<u64>(std::max(static_cast<s64>(x[0]), smallest_of(mode.as)));
  return std::min(x[0], largest_of(mode.as));
}

u64 integer_to_float(const modifiers& mode, const u64* x) {
  const bool negative = is_negative(x[0], mode.from);
  return from_integer(negative ? -x[0] : x[0], negative, mode.as, mode);
}

u64 float_to_integer(const modifiers& mode, const u64* x) {
  const double number = round_to_integer(read_float(mode, x[0]), mode.round);
  if (std::isnan(number)) {
    return mode.from == type::f64 || bits_of(mode.as) == 64 ? u64{1} << (bits_of(mode.as) - 1) : 0;
  }
  if (number >= static_cast<double>(largest_of(mode.as))) return largest_of(mode.as);
  if (number <= static_cast<double>(smallest_of(mode.as))) return static_cast<u64>(smallest_of(mode.as));
  return number < 0 ? static_cast<u64>(static_cast<s64>(number)) : static_cast<u64>(number);
}

u64 float_to_float(const modifiers& mode, const u64* x) { return write_float(mode, read_float(mode, x[0])); }

u64 float_to_whole_float(const modifiers& mode, const u64* x) {
  return write_float(mode, round_to_integer(read_float(mode, x[0]), mode.round));
}

// From a pair, or from two inputs of which the first gives the upper half.
u64 to_pair(const modifiers& mode, const u64* x) {
  const unsigned from_bits = bits_of(element_of(mode.from));
  const u64 high = is_pair(mode.from) ? x[0] >> from_bits : x[0];
  const u64 low = is_pair(mode.from) ? x[0] & low_bits(from_bits) : x[1];
  return write_float(mode, read_float(mode, high)) << bits_of(element_of(mode.as)) |
         write_float(mode, read_float(mode, low));
}

scalar_function choose_float_conversion(decoder& d) {
  modifiers& mode = d.mode;
  if (is_pair(mode.as) ? mode.from != type::f32 && !is_pair(mode.from) : is_pair(mode.from)) d.unsupported();
  if (const auto whole = mode.as == mode.from ? d.take_any("rni rzi rmi rpi") : std::nullopt) {
    mode.round = static_cast<rounding>(*whole);
    return float_to_whole_float;
  }
  const bool narrows = bits_of(element_of(mode.as)) < bits_of(element_of(mode.from)) || mode.as == type::tf32;
  const std::string_view directions = mode.as == type::tf32 ? "rn rz rm rp rna" : "rn rz rm rp";
  mode.round = static_cast<rounding>(narrows ? d.take_one(directions) : d.take_any(directions).value_or(0));
  mode.relu = d.take("relu");
  mode.finite = d.take("satfinite");
  if (bits_of(element_of(mode.as)) == 8 && !mode.finite) d.unsupported("without .satfinite");
  return is_pair(mode.as) ? to_pair : float_to_float;
}

void decode_cvt(decoder& d) {
  constexpr std::string_view sources =
      "u8 u16 u32 u64 s8 s16 s32 s64 f16 bf16 f32 f64 f16x2 bf16x2 e4m3x2 e5m2x2";
  modifiers& mode = d.mode;
  if (d.take("pack")) d.unsupported();
  mode.as = d.take_type(fmt::format("{} tf32", sources));
  mode.from = d.take_type(sources);
  mode.saturate = d.take("sat");
  mode.flush = (mode.as == type::f32 || mode.from == type::f32) && d.take("ftz");
  scalar_function convert = integer_to_integer;
  if (is_float(mode.as) && is_float(mode.from)) {
    convert = choose_float_conversion(d);
  } else if (is_pair(mode.as) || is_pair(mode.from) || mode.as == type::tf32) {
    d.unsupported();
  } else if (is_float(mode.as)) {
    mode.round = static_cast<rounding>(d.take_one("rn rz rm rp"));
    convert = integer_to_float;
  } else if (is_float(mode.from)) {
    mode.round = static_cast<rounding>(d.take_one("rni rzi rmi rpi"));
    convert = float_to_integer;
  }
  std::vector<value> inputs{d.input(d.at(1), mode.from, fit::or_wider)};
  if (is_pair(mode.as) && !is_pair(mode.from)) inputs.push_back(d.input(2, mode.from));
  d.compute(convert, d.output(d.at(0), mode.as, fit::or_wider), inputs);
}

type part_type(decoder& d, const operand& parts) {
  const std::size_t count = parts.items.size();
  const auto part =
      count == 2 || count == 4 ? type_named(fmt::format("b{}", bits_of(d.mode.as) / count)) : std::nullopt;
  if (!part) d.invalid("the vector has the wrong number of elements");
  return *part;
}

u64 pack(const modifiers& mode, const u64* x) {
  u64 packed = 0;
  for (unsigned shift = 0; shift < bits_of(mode.as); shift += bits_of(mode.from)) packed |= *x++ << shift;
  return packed;
}

u64 unpack(const modifiers& mode, const u64* x) { return x[0] >> (mode.variant * bits_of(mode.from)); }

void decode_mov(decoder& d) {
  modifiers& mode = d.mode;
  mode.as = d.take_type("pred b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64");
  if (d.at(1).shape == operand::form::vector) {
    mode.from = part_type(d, d.at(1));
    std::vector<value> parts;
    for (const operand& part : d.at(1).items) parts.push_back(d.input(part, mode.from));
    d.compute(fmt::format("pack.{}", name_of(mode.from)), pack, d.output(0, mode.as), parts);
  } else if (d.at(0).shape == operand::form::vector) {
    mode.from = part_type(d, d.at(0));
    const value whole = d.input(1, mode.as);
    for (const operand& part : d.at(0).items) {
      d.compute(fmt::format("unpack.{}.{}", name_of(mode.from), mode.variant), unpack,
                d.output(part, mode.from), {whole});
      ++mode.variant;
    }
  } else {
    d.copy(d.output(0, mode.as), d.input(1, mode.as));
  }
}

}  // namespace

bool decode_conversion(decoder& d) {
  if (d.name() == "cvt") {
    decode_cvt(d);
  } else if (d.name() == "mov") {
    decode_mov(d);
  } else {
    return false;
  }
  return true;
}

}  // namespace medusa::emulator::ptx
