// Integer arithmetic and bit manipulation. Inputs come extended to 64 bits, and results are cut to size.
#include <algorithm>
#include <bit>

#include "emulator/ptx/decoder.hpp"

namespace medusa::emulator::ptx {
namespace {

using m = const modifiers&;
using in = const u64*;

constexpr std::string_view numbers = "u16 u32 u64 s16 s32 s64";
constexpr std::string_view words = "u32 u64 s32 s64";
constexpr std::string_view logical = "pred b16 b32 b64";

s64 with_sign(u64 bits) { return static_cast<s64>(bits); }
bool below(m mode, u64 a, u64 b) { return is_signed(mode.as) ? with_sign(a) < with_sign(b) : a < b; }
u64 smaller(m mode, in x) { return below(mode, x[0], x[1]) ? x[0] : x[1]; }
u64 larger(m mode, in x) { return below(mode, x[0], x[1]) ? x[1] : x[0]; }
u64 clamp_to_s32(u64 bits) {
  return static_cast<u64>(std::clamp<s64>(with_sign(bits), INT32_MIN, INT32_MAX));
}
u64 sum(m mode, u64 a, u64 b) { return mode.saturate ? clamp_to_s32(a + b) : a + b; }

u64 multiply_high(m mode, u64 a, u64 b) {
  if (bits_of(mode.as) < 64) return extend(a * b >> bits_of(mode.as), mode.as);
  const auto high = static_cast<u64>(static_cast<__uint128_t>(a) * b >> 64);
  return is_signed(mode.as) ? high - (with_sign(a) < 0 ? b : 0) - (with_sign(b) < 0 ? a : 0) : high;
}

// Division by zero is unspecified, and does not fault.
u64 divide(m mode, in x) {
  if (x[1] == 0) return ~u64{0};
  if (!is_signed(mode.as)) return x[0] / x[1];
  return with_sign(x[1]) == -1 ? -x[0] : static_cast<u64>(with_sign(x[0]) / with_sign(x[1]));
}

u64 shift_right(m mode, in x) {
  if (is_signed(mode.as)) return static_cast<u64>(with_sign(x[0]) >> std::min<u64>(x[1], 63));
  return x[1] < 64 ? x[0] >> x[1] : 0;
}

u64 reverse_bits(m mode, in x) {
  u64 reversed = 0;
  for (unsigned i = 0; i < bits_of(mode.as); ++i) reversed = reversed << 1 | (x[0] >> i & 1);
  return reversed;
}

u64 extract_field(m mode, in x) {
  const unsigned width = bits_of(mode.as);
  const unsigned start = x[1] & 0xff;
  const unsigned length = x[2] & 0xff;
  if (length == 0) return 0;
  const u64 present = start < width ? low_bits(std::min(length, width - start)) : 0;
  const bool negative = is_signed(mode.as) && (x[0] >> std::min(start + length - 1, width - 1) & 1) != 0;
  return (x[0] >> (start % 64) & present) | (negative ? ~present : 0);
}

u64 insert_field(m, in x) {
  const unsigned start = x[2] & 0xff;
  if (start >= 64) return x[1];
  const u64 field = low_bits(x[3] & 0xff) << start;
  return (x[1] & ~field) | (x[0] << start & field);
}

u64 find_leading_bit(m mode, in x) {
  const u64 bits = is_signed(mode.as) && with_sign(x[0]) < 0 ? ~x[0] : x[0];
  if (bits == 0) return ~u64{0};
  const u64 position = 63 - std::countl_zero(bits);
  return mode.variant != 0 ? bits_of(mode.as) - 1 - position : position;
}

u64 find_nth_bit(m, in x) {
  s64 left = with_sign(extend(x[2], type::s32));
  if (left == 0) return x[1] < 32 && (x[0] >> x[1] & 1) != 0 ? x[1] : ~u64{0};
  const s64 step = left > 0 ? 1 : -1;
  for (u64 position = x[1]; position < 32; position += static_cast<u64>(step)) {
    if ((x[0] >> position & 1) != 0) left -= step;
    if (left == 0) return position;
  }
  return ~u64{0};
}

u64 permute(m mode, in x) {
  // The selectors that the modes f4e, b4e, rc8, ecl, ecr and rc16 stand for.
  constexpr u16 selectors[6][4] = {{0x3210, 0x4321, 0x5432, 0x6543}, {0x5670, 0x6701, 0x7012, 0x0123},
                                   {0x0000, 0x1111, 0x2222, 0x3333}, {0x3210, 0x3211, 0x3222, 0x3333},
                                   {0x0000, 0x1110, 0x2210, 0x3210}, {0x1010, 0x3232, 0x1010, 0x3232}};
  const u64 selector = mode.variant == 0 ? x[2] : selectors[mode.variant - 1][x[2] & 3];
  u64 result = 0;
  for (unsigned i = 0; i < 4; ++i) {
    const u64 choice = selector >> (4 * i);
    const u64 byte = (x[1] << 32 | x[0]) >> (8 * (choice & 7)) & 0xff;
    result |= ((choice & 8) != 0 ? (byte >> 7) * 0xff : byte) << (8 * i);
  }
  return result;
}

u64 look_up_logic(m, in x) {
  u64 result = 0;
  for (unsigned row = 0; row < 8; ++row) {
    const auto term = [&](unsigned input) { return (row >> (2 - input) & 1) != 0 ? x[input] : ~x[input]; };
    if ((x[3] >> row & 1) != 0) result |= term(0) & term(1) & term(2);
  }
  return result;
}

// The variant is 1 for a shift to the right, plus 2 to clamp the amount.
u64 funnel_shift(m mode, in x) {
  const u64 amount = (mode.variant & 2) != 0 ? std::min<u64>(x[2], 32) : x[2] & 31;
  const u64 joined = x[1] << 32 | x[0];
  return (mode.variant & 1) != 0 ? joined >> amount : joined << amount >> 32;
}

// dp4a has variant 0, dp2a.lo 1 and dp2a.hi 2.
u64 dot_product(m mode, in x) {
  const bool halves = mode.variant != 0;
  const type a_part = is_signed(mode.as) ? (halves ? type::s16 : type::s8) : (halves ? type::u16 : type::u8);
  const type b_part = is_signed(mode.from) ? type::s8 : type::u8;
  u64 total = x[2];
  for (unsigned i = 0; i < (halves ? 2U : 4U); ++i) {
    total += extend(x[0] >> (i * bits_of(a_part)), a_part) *
             extend(x[1] >> (8 * i + (mode.variant == 2 ? 16 : 0)), b_part);
  }
  return total;
}

u64 multiply_24(m mode, in x) {
  const auto low_24 = [&](u64 bits) { return static_cast<u64>(with_sign(extend(bits << 8, mode.as)) >> 8); };
  return sum(mode, extend(low_24(x[0]) * low_24(x[1]) >> (mode.variant != 0 ? 16 : 0), mode.as), x[2]);
}

// A bit position, which wraps, or is clamped if the variant is 1.
unsigned position(m mode, u64 bits) {
  return static_cast<unsigned>(mode.variant != 0 ? std::min<u64>(bits, 32) : bits & 31);
}
u64 make_mask(m mode, in x) { return low_bits(position(mode, x[1])) << position(mode, x[0]); }

u64 extend_field(m mode, in x) {
  const u64 field[] = {x[0], 0, position(mode, x[1])};
  return extract_field(mode, field);
}

// An opcode with a type and at most one other modifier. In `operands`, the result comes first,
// `t` is the instruction's type and `u` is u32.
struct plain_opcode {
  std::string_view name;
  std::string_view types;
  std::string_view operands;
  scalar_function compute;
  std::string_view variants;  // numbered from 1
};

constexpr plain_opcode plain_opcodes[] = {
    {"and", logical, "ttt", [](m, in x) { return x[0] & x[1]; }},
    {"or", logical, "ttt", [](m, in x) { return x[0] | x[1]; }},
    {"xor", logical, "ttt", [](m, in x) { return x[0] ^ x[1]; }},
    {"not", logical, "tt", [](m, in x) { return ~x[0]; }},
    {"cnot", "b16 b32 b64", "tt", [](m, in x) { return u64{x[0] == 0}; }},
    {"shl", "b16 b32 b64", "ttu", [](m, in x) { return x[1] < 64 ? x[0] << x[1] : 0; }},
    {"shr", "b16 b32 b64 u16 u32 u64 s16 s32 s64", "ttu", shift_right},
    {"div", numbers, "ttt", divide},
    {"rem", numbers, "ttt", [](m mode, in x) { return x[0] - divide(mode, x) * x[1]; }},
    {"abs", "s16 s32 s64", "tt", [](m, in x) { return with_sign(x[0]) < 0 ? -x[0] : x[0]; }},
    {"neg", "s16 s32 s64", "tt", [](m, in x) { return -x[0]; }},
    {"min", numbers, "ttt", smaller},
    {"max", numbers, "ttt", larger},
    {"sad", numbers, "tttt",
     [](m mode, in x) { return x[2] + (below(mode, x[0], x[1]) ? x[1] - x[0] : x[0] - x[1]); }},
    {"popc", "b32 b64", "ut", [](m, in x) -> u64 { return std::popcount(x[0]); }},
    {"clz", "b32 b64", "ut", [](m mode, in x) -> u64 { return bits_of(mode.as) - std::bit_width(x[0]); }},
    {"brev", "b32 b64", "tt", reverse_bits},
    {"bfind", words, "ut", find_leading_bit, "shiftamt"},
    {"fns", "b32", "tttt", find_nth_bit},
    {"bfe", words, "ttuu", extract_field},
    {"bfi", "b32 b64", "tttuu", insert_field},
    {"prmt", "b32", "tttt", permute, "f4e b4e rc8 ecl ecr rc16"},
    {"lop3", "b32", "ttttt", look_up_logic},
};

void emit_plain(decoder& d, std::string_view operands, scalar_function compute) {
  const auto type_at = [&](std::size_t i) { return operands[i] == 'u' ? type::u32 : d.mode.as; };
  std::vector<value> inputs;
  for (std::size_t i = 1; i < operands.size(); ++i) inputs.push_back(d.input(i, type_at(i)));
  d.compute(compute, d.output(0, type_at(0)), inputs);
}

// A sum or difference that reads or writes the carry flag.
void emit_with_carry(decoder& d, value a, value b, bool subtracts, bool reads_carry, bool writes_carry) {
  if (bits_of(d.mode.as) < 32) d.unsupported();
  d.mode.variant = subtracts ? 1 : 0;
  const std::vector<value> inputs{a, b, reads_carry ? d.carry : d.literal(0, type::u32)};
  const value carry_out = d.temporary(type::u32);
  const scalar_function carries = [](m mode, in x) {
    const __uint128_t left = x[0] & low_bits(bits_of(mode.as));
    const __uint128_t right = static_cast<__uint128_t>(x[1] & low_bits(bits_of(mode.as))) + (x[2] & 1);
    return static_cast<u64>((mode.variant != 0 ? left - right : left + right) >> bits_of(mode.as)) & 1;
  };
  if (writes_carry) d.compute(carries, carry_out, inputs);
  d.compute(
      [](m mode, in x) { return mode.variant != 0 ? x[0] - x[1] - (x[2] & 1) : x[0] + x[1] + (x[2] & 1); },
      d.output(0, d.mode.as), inputs);
  if (writes_carry) d.copy(d.carry, carry_out);
}

void decode_sum(decoder& d) {
  const type t = d.mode.as = d.take_type(numbers);
  const bool subtracts = d.name().starts_with("sub");
  const bool reads_carry = d.name().ends_with('c');
  const bool writes_carry = d.take("cc");
  if (reads_carry || writes_carry) {
    return emit_with_carry(d, d.input(1, t), d.input(2, t), subtracts, reads_carry, writes_carry);
  }
  d.mode.saturate = t == type::s32 && d.take("sat");
  if (subtracts) return d.compute_uniform([](m mode, in x) { return sum(mode, x[0], -x[1]); }, 2);
  d.compute_uniform([](m mode, in x) { return sum(mode, x[0], x[1]); }, 2);
}

// An input that an instruction lacks is 0, so mul is mad without its third.
void decode_product(decoder& d) {
  enum part : u8 { low, high, wide };
  const u8 kept = d.take_one("lo hi wide");
  const type t = d.mode.as = d.take_type(kept == wide ? "u16 u32 s16 s32" : numbers);
  const type result = kept == wide ? static_cast<type>(static_cast<u8>(t) + 1) : t;
  scalar_function multiply = [](m, in x) { return x[0] * x[1] + x[2]; };
  if (kept == high) multiply = [](m mode, in x) { return sum(mode, multiply_high(mode, x[0], x[1]), x[2]); };
  std::vector<value> inputs{d.input(1, t), d.input(2, t)};
  if (d.name() != "mul") {
    const bool writes_carry = kept != wide && d.take("cc");
    if (writes_carry || d.name() == "madc") {
      const value product = d.temporary(t);
      d.compute(multiply, product, inputs);
      return emit_with_carry(d, product, d.input(3, t), false, d.name() == "madc", writes_carry);
    }
    d.mode.saturate = kept == high && t == type::s32 && d.take("sat");
    inputs.push_back(d.input(3, result));
  }
  d.compute(multiply, d.output(0, result), inputs);
}

}  // namespace

bool decode_integer(decoder& d) {
  modifiers& mode = d.mode;
  const std::string_view name = d.name();
  if (listed("add min max", name) && d.has_type("u16x2 s16x2")) {
    mode.as = d.take_one("u16x2 s16x2") == 0 ? type::u16 : type::s16;
    const scalar_function add = [](m, in x) { return x[0] + x[1]; };
    d.compute_halves(name == "add" ? add : name == "min" ? smaller : larger, 2);
    return true;
  }
  if (listed("min max", name) && d.take("relu")) {
    mode.as = d.take_type("s32");
    mode.variant = name == "max" ? 1 : 0;
    emit_plain(d, "ttt", [](m chosen, in x) -> u64 {
      const u64 extreme = chosen.variant == 1 ? larger(chosen, x) : smaller(chosen, x);
      return static_cast<s32>(extreme) < 0 ? 0 : extreme;
    });
    return true;
  }
  for (const plain_opcode& known : plain_opcodes) {
    if (known.name != name) continue;
    mode.as = d.take_type(known.types);
    if (const auto variant = d.take_any(known.variants)) mode.variant = *variant + 1;
    emit_plain(d, known.operands, known.compute);
    return true;
  }
  if (listed("add sub addc subc", name)) {
    decode_sum(d);
  } else if (listed("mul mad madc", name)) {
    decode_product(d);
  } else if (name == "mul24" || name == "mad24") {
    mode.variant = d.take_one("lo hi");
    mode.as = d.take_type("u32 s32");
    mode.saturate = name == "mad24" && mode.variant == 1 && mode.as == type::s32 && d.take("sat");
    d.compute_uniform(multiply_24, name == "mul24" ? 2 : 3);
  } else if (name == "shf") {
    mode.variant = d.take_one("l r");
    mode.variant |= d.take_one("wrap clamp") << 1;
    mode.as = d.take_type("b32");
    d.compute_uniform(funnel_shift, 3);
  } else if (name == "dp4a" || name == "dp2a") {
    if (name == "dp2a") mode.variant = d.take_one("lo hi") + 1;
    mode.as = d.take_type("u32 s32");
    mode.from = d.take_type("u32 s32");
    d.compute_uniform(dot_product, 3);
  } else if (name == "bmsk" || name == "szext") {
    mode.variant = d.take_one("wrap clamp");
    mode.as = d.take_type(name == "bmsk" ? "b32" : "u32 s32");
    emit_plain(d, "ttu", name == "bmsk" ? make_mask : extend_field);
  } else {
    return false;
  }
  return true;
}

}  // namespace medusa::emulator::ptx
