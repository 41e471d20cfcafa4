// setp, set, selp and slct.
#include "emulator/ptx/decoder.hpp"
#include "emulator/ptx/machine.hpp"
#include "emulator/ptx/numbers.hpp"

namespace medusa::emulator::ptx {
namespace {

constexpr std::string_view scalars = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64";
constexpr std::string_view comparable = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64 f16 bf16 f16x2 bf16x2";

// A comparison is the set of outcomes that make it true.
enum outcome : u8 { less = 1, equal = 2, greater = 4, unordered = 8 };
constexpr std::string_view float_comparisons = "lt eq le gt ne ge num nan ltu equ leu gtu neu geu";

u8 take_comparison(decoder& d, type t) {
  if (is_float(t)) return d.take_one(float_comparisons) + 1;
  if (const auto plain = d.take_any("lt eq le gt ne ge")) return *plain + 1;
  if (is_signed(t)) d.unsupported();
  constexpr u8 outcomes[] = {less, less | equal, greater, greater | equal};
  return outcomes[d.take_one("lo ls hi hs")];
}

template <class T>
outcome order(T a, T b) {
  return a < b ? less : a == b ? equal : a > b ? greater : unordered;
}

// Of a pair, `Half` chooses the element.
template <unsigned Half>
u64 compare(const modifiers& mode, const u64* x) {
  const auto number = [&](u64 bits) {
    return to_double(is_pair(mode.as) ? bits >> (16 * Half) & 0xffff : bits, element_of(mode.as), mode.flush);
  };
  const outcome found = is_float(mode.as)    ? order(number(x[0]), number(x[1]))
                        : is_signed(mode.as) ? order(static_cast<s64>(x[0]), static_cast<s64>(x[1]))
                                             : order(x[0], x[1]);
  return (mode.variant & found) != 0 ? 1 : 0;
}

u64 select(const modifiers&, const u64* x) { return x[2] != 0 ? x[0] : x[1]; }

// Writes both results at once, because either may be the instruction's own guard or input.
void combine(const instruction& step, warp& w, u32 lanes) {
  const u32 other = w.mask_at(step.operands[4].at);
  for (std::size_t i = 0; i < 2; ++i) {
    const u32 compared = w.mask_at(step.operands[2 + i].at);
    const u32 combined[] = {compared & other, compared | other, compared ^ other};
    u32& result = w.mask_at(step.operands[i].at);
    result = (result & ~lanes) | (combined[step.mode.variant] & lanes);
  }
}

// Emits the comparison of operands 1 and 2 into `first`, and its complement, or the comparison of
// the upper halves, into `second`. Both are combined with operand 3 if a modifier says how.
void emit_comparison(decoder& d, value first, std::optional<value> second) {
  modifiers& mode = d.mode;
  mode.variant = take_comparison(d, mode.as);
  mode.flush = is_float(mode.as) && mode.as != type::f64 && d.take("ftz");
  const std::vector<value> inputs{d.input(1, mode.as), d.input(2, mode.as)};
  const std::optional<u8> logic = d.take_any("and or xor");
  if (!logic && !second) return d.compute(compare<0>, first, inputs);

  const value other = logic ? d.input(3, type::pred) : d.literal(1, type::pred);
  const value low = d.temporary(type::pred);
  const value high = d.temporary(type::pred);
  d.compute("", compare<0>, low, inputs);
  if (!is_pair(mode.as)) mode.variant = static_cast<u8>(~mode.variant);
  if (second) d.compute("", compare<1>, high, inputs);
  mode.variant = logic.value_or(0);
  d.emit(combine, {first, second.value_or(d.temporary(type::pred))}, {low, second ? high : low, other});
}

void decode_setp(decoder& d) {
  d.mode.as = d.take_type(comparable);
  const operand& result = d.at(0);
  if (result.shape != operand::form::pair)
    return emit_comparison(d, d.output(result, type::pred), std::nullopt);
  emit_comparison(d, d.output(result.items[0], type::pred), d.output(result.items[1], type::pred));
}

void decode_set(decoder& d) {
  const type result = d.take_type("u16 s16 u32 s32 f32 f16 bf16 f16x2 bf16x2");
  d.mode.as = d.take_type(comparable);
  const bool pair = is_pair(d.mode.as);
  if (pair ? bits_of(result) != 32 || result == type::f32 : is_pair(result)) d.unsupported();
  const value low = d.temporary(type::pred);
  const value high = pair ? d.temporary(type::pred) : d.literal(0, type::pred);
  emit_comparison(d, low, pair ? std::optional(high) : std::nullopt);
  const u64 truth = is_float(result) ? from_double(1, element_of(result), {}) : low_bits(pair ? 16 : 32);
  d.compute([](const modifiers&, const u64* x) { return x[0] * x[2] | x[1] * x[2] << 16; },
            d.output(0, result), {low, high, d.literal(truth, type::u32)});
}

u64 select_by_sign(const modifiers& mode, const u64* x) {
  const bool first =
      mode.from == type::f32 ? to_double(x[2], type::f32, mode.flush) >= 0 : static_cast<s64>(x[2]) >= 0;
  return first ? x[0] : x[1];
}

}  // namespace

bool decode_comparison(decoder& d) {
  modifiers& mode = d.mode;
  if (d.name() == "setp") {
    decode_setp(d);
  } else if (d.name() == "set") {
    decode_set(d);
  } else if (d.name() == "selp") {
    mode.as = d.take_type(scalars);
    d.compute("selp", select, d.output(0, mode.as),
              {d.input(1, mode.as), d.input(2, mode.as), d.input(3, type::pred)});
  } else if (d.name() == "slct") {
    mode.as = d.take_type(scalars);
    mode.from = d.take_type("s32 f32");
    mode.flush = mode.from == type::f32 && d.take("ftz");
    d.compute(select_by_sign, d.output(0, mode.as),
              {d.input(1, mode.as), d.input(2, mode.as), d.input(3, mode.from)});
  } else {
    return false;
  }
  return true;
}

}  // namespace medusa::emulator::ptx
