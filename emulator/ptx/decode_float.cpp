// Floating-point arithmetic. Every format is computed in double and rounded once more, which gives
// the correctly rounded result: a double has over twice the digits, and fma rounds to odd first.
#include <bit>
#include <cfenv>
#include <cmath>
#include <utility>

#include "emulator/ptx/decoder.hpp"
#include "emulator/ptx/numbers.hpp"

namespace medusa::emulator::ptx {
namespace {

constexpr std::string_view all_formats = "f32 f64 f16 f16x2 bf16 bf16x2";

// The first seven are exact, and take a rounding mode.
constexpr std::string_view operation_names[] = {"add",   "sub", "mul", "fma", "div", "rcp", "sqrt",
                                                "rsqrt", "sin", "cos", "lg2", "ex2", "tanh"};
enum class operation : u8 { add, sub, mul, fma, div, rcp, sqrt, rsqrt, sin, cos, lg2, ex2, tanh, fast_div };

// For formats up to f32, whose product is exact.
double fma_rounded_to_odd(double a, double b, double c) {
  const double product = a * b;
  const double sum = product + c;
  const double c_part = sum - product;
  const double error = (product - (sum - c_part)) + (c - c_part);
  if (!std::isfinite(sum) || error == 0 || (std::bit_cast<u64>(sum) & 1) != 0) return sum;
  return std::nextafter(sum, error > 0 ? HUGE_VAL : -HUGE_VAL);
}

double evaluate(operation which, double a, double b, double c) {
  switch (which) {
    case operation::add: return a + b;
    case operation::sub: return a - b;
    case operation::mul: return a * b;
    case operation::fma: return std::fma(a, b, c);
    case operation::div: return a / b;
    case operation::rcp: return 1 / a;
    case operation::sqrt: return std::sqrt(a);
    case operation::rsqrt: return 1 / std::sqrt(a);
    case operation::sin: return std::sin(a);
    case operation::cos: return std::cos(a);
    case operation::lg2: return std::log2(a);
    case operation::ex2: return std::exp2(a);
    case operation::tanh: return std::tanh(a);
    case operation::fast_div: return std::fabs(b) > 0x1p126 ? a * std::copysign(0.0, b) : a / b;
  }
  return 0;
}

// Volatile keeps the arithmetic between the two changes of mode.
double evaluate_directed(operation which, rounding direction, double a, double b, double c) {
  const volatile double inputs[] = {a, b, c};
  std::fesetround(direction == rounding::zero ? FE_TOWARDZERO
                  : direction == rounding::up ? FE_UPWARD
                                              : FE_DOWNWARD);
  const volatile double result = evaluate(which, inputs[0], inputs[1], inputs[2]);
  std::fesetround(FE_TONEAREST);
  return result;
}

u64 arithmetic(const modifiers& mode, const u64* inputs) {
  return for_each_element(mode, inputs, [&](type format, const u64* x) {
    const auto which = static_cast<operation>(mode.variant);
    const double a = to_double(x[0], format, mode.flush);
    const double b =
        which <= operation::div || which == operation::fast_div ? to_double(x[1], format, mode.flush) : 0;
    const double c = which == operation::fma ? to_double(x[2], format, mode.flush) : 0;
    if (mode.round != rounding::nearest)
      return from_double(evaluate_directed(which, mode.round, a, b, c), format, mode);
    const bool narrow_fma = which == operation::fma && format != type::f64;
    return from_double(narrow_fma ? fma_rounded_to_odd(a, b, c) : evaluate(which, a, b, c), format, mode);
  });
}

// All inputs but the last have 16 bits, and are widened first.
void emit_mixed(decoder& d, std::size_t input_count) {
  const type narrow = d.mode.from = d.take_type("f16 bf16");
  const scalar_function widen = [](const modifiers& mode, const u64* x) {
    return from_double(to_double(x[0], mode.from), type::f32, {});
  };
  std::vector<value> inputs;
  for (std::size_t i = 1; i < input_count; ++i) {
    d.compute(narrow == type::f16 ? "cvt.f32.f16" : "cvt.f32.bf16", widen,
              inputs.emplace_back(d.temporary(type::f32)), {d.input(i, narrow)});
  }
  inputs.push_back(d.input(input_count, type::f32));
  d.compute(arithmetic, d.output(0, type::f32), inputs);
}

void decode_arithmetic(decoder& d, operation which) {
  modifiers& mode = d.mode;
  const bool takes_halves = which <= operation::fma || which >= operation::ex2;
  const bool packed = which <= operation::fma && d.take("f32x2");
  mode.as = packed ? type::f32
                   : d.take_type(takes_halves                ? all_formats
                                 : which <= operation::rsqrt ? "f32 f64"
                                                             : "f32");
  const bool half = mode.as != type::f32 && mode.as != type::f64;
  const std::size_t inputs = which == operation::fma ? 3 : which <= operation::div ? 2 : 1;
  if (which >= operation::div && d.take("approx")) {
    if (which == operation::div) which = operation::fast_div;
    mode.flush = d.take("ftz");
  } else {
    if (which > operation::sqrt) d.unsupported("without .approx");
    const std::string_view directions = half ? "rn" : "rn rz rm rp";
    if (which != operation::div || mode.as != type::f32 || !d.take("full")) {
      mode.round = static_cast<rounding>(which < operation::fma ? d.take_any(directions).value_or(0)
                                                                : d.take_one(directions));
    }
    mode.flush = mode.as != type::f64 && d.take("ftz");
    mode.saturate = mode.as != type::f64 && which <= operation::fma && d.take("sat");
    mode.relu = half && which == operation::fma && d.take("relu");
  }
  mode.variant = static_cast<u8>(which);
  if (packed) return d.compute_halves(arithmetic, inputs);
  const bool may_mix = mode.as == type::f32 && which <= operation::fma && which != operation::mul;
  if (may_mix && d.has_type("f16 bf16")) return emit_mixed(d, inputs);
  d.compute_uniform(arithmetic, inputs);
}

enum extreme_option : u8 { larger = 1, keeps_nan = 2, xor_sign = 4 };

u64 extreme(const modifiers& mode, const u64* inputs) {
  return for_each_element(mode, inputs, [&](type format, const u64* x) {
    const double a = to_double(x[0], format, mode.flush);
    const double b = to_double(x[1], format, mode.flush);
    const bool wants_larger = (mode.variant & larger) != 0;
    double result = float_extreme(a, b, wants_larger);
    if ((mode.variant & xor_sign) != 0) {
      result = float_extreme(std::fabs(a), std::fabs(b), wants_larger);
      if (std::signbit(a) != std::signbit(b)) result = -result;
    }
    if ((mode.variant & keeps_nan) != 0 && std::isunordered(a, b)) result = NAN;
    return from_double(result, format, mode);
  });
}

u64 change_sign(const modifiers& mode, const u64* inputs) {
  return for_each_element(mode, inputs, [&](type format, const u64* x) {
    const u64 sign = u64{1} << (bits_of(format) - 1);
    const u64 bits = mode.flush && is_subnormal(x[0], format) ? x[0] & sign : x[0];
    return mode.variant != 0 ? bits ^ sign : bits & ~sign;
  });
}

u64 copy_sign(const modifiers& mode, const u64* x) {
  const u64 sign = u64{1} << (bits_of(mode.as) - 1);
  return (x[0] & sign) | (x[1] & ~sign);
}

u64 test_class(const modifiers& mode, const u64* x) {
  const double a = to_double(x[0], mode.as);
  const bool subnormal = is_subnormal(x[0], mode.as);
  const bool answers[] = {
      std::isfinite(a), std::isinf(a), !std::isnan(a), std::isnan(a), std::isfinite(a) && !subnormal,
      subnormal};
  return answers[mode.variant] ? 1 : 0;
}

}  // namespace

bool decode_float(decoder& d) {
  if (!d.has_type(all_formats) && !d.has_type("f32x2")) return false;
  modifiers& mode = d.mode;
  const std::string_view name = d.name() == "mad" ? "fma" : d.name();
  for (std::size_t i = 0; i < std::size(operation_names); ++i) {
    if (operation_names[i] != name) continue;
    decode_arithmetic(d, static_cast<operation>(i));
    return true;
  }
  if (listed("min max abs neg", name)) {
    mode.as = d.take_type(all_formats);
    mode.flush = mode.as != type::f64 && d.take("ftz");
    mode.variant = name == "max" || name == "neg" ? 1 : 0;
    if (name == "abs" || name == "neg") {
      d.compute_uniform(change_sign, 1);
      return true;
    }
    if (d.take("NaN")) mode.variant |= keeps_nan;
    if (d.take("xorsign")) {
      d.take_one("abs");
      mode.variant |= xor_sign;
    }
    value first = d.input(1, mode.as);
    const bool three = d.operand_count() == 4 && mode.as == type::f32 && (mode.variant & xor_sign) == 0;
    if (three) {
      const value given = std::exchange(first, d.temporary(mode.as));
      d.compute(extreme, first, {given, d.input(3, mode.as)});
    }
    d.compute(extreme, d.output(0, mode.as), {first, d.input(2, mode.as)});
  } else if (name == "copysign") {
    mode.as = d.take_type("f32 f64");
    d.compute_uniform(copy_sign, 2);
  } else if (name == "testp") {
    mode.variant = d.take_one("finite infinite number notanumber normal subnormal");
    mode.as = d.take_type("f32 f64");
    d.compute(test_class, d.output(0, type::pred), {d.input(1, mode.as)});
  } else {
    return false;
  }
  return true;
}

}  // namespace medusa::emulator::ptx
