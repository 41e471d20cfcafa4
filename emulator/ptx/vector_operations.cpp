// The common opcodes again, as loops over a whole warp that the compiler vectorises. Each gives
// the same bits as its scalar form. Idle lanes are computed too, so none of these may trap.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <type_traits>

#include "emulator/ptx/decoder.hpp"
#include "emulator/ptx/machine.hpp"
#include "emulator/ptx/numbers.hpp"
#include "emulator/ptx/operations.hpp"

namespace medusa::emulator::ptx {
namespace {

// A whole predicate register, where `bool` is one lane of it.
enum class mask : u32 {};

template <class T>
constexpr storage held_as = std::is_same_v<T, bool> || std::is_same_v<T, mask> ? storage::mask
                            : sizeof(T) == 8                                   ? storage::wide
                                                                               : storage::narrow;

template <class T>
using bits_for = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T>
struct reader {
  const T* lanes;
  reader(const warp& w, value v) : lanes(w.lanes_of<T>(v)) {}
  T operator[](unsigned lane) const { return lanes[lane]; }
};

template <>
struct reader<bool> {
  u32 bits;
  reader(const warp& w, value v) : bits(w.mask_at(v.at)) {}
  bool operator[](unsigned lane) const { return (bits & lane_bits[lane]) != 0; }
};

// A floating-point result's NaN becomes the canonical one, whatever the processor made of it.
template <class T>
bits_for<T> result_bits(T result) {
  const auto bits = std::bit_cast<bits_for<T>>(result);
  if constexpr (std::is_same_v<T, float>) return std::isnan(result) ? 0x7fffffff : bits;
  if constexpr (std::is_same_v<T, double>) return std::isnan(result) ? 0xfff8000000000000 : bits;
  return bits;
}

template <class Function, class Result, class... Inputs>
struct lanewise {
  static void run(const instruction& step, warp& w, u32 lanes) {
    expand(step, w, lanes, std::index_sequence_for<Inputs...>{});
  }

  template <std::size_t... Index>
  static void expand(const instruction& step, warp& w, u32 lanes, std::index_sequence<Index...>) {
    if constexpr (std::is_same_v<Result, mask>) {
      merge(w, step, static_cast<u32>(Function{}(mask{w.mask_at(step.operands[Index + 1].at)}...)), lanes);
    } else {
      apply(step, w, lanes, reader<Inputs>(w, step.operands[Index + 1])...);
    }
  }

  static void merge(warp& w, const instruction& step, u32 bits, u32 lanes) {
    u32& result = w.mask_at(step.operands[0].at);
    result = (result & ~lanes) | (bits & lanes);
  }

  static void apply(const instruction& step, warp& w, u32 lanes, const reader<Inputs>... inputs) {
    if constexpr (std::is_same_v<Result, bool>) {
      u32 bits = 0;
#pragma omp simd reduction(| : bits)
      for (unsigned lane = 0; lane < warp_size; ++lane)
        bits |= lane_bits[lane] & -u32{Function{}(inputs[lane]...)};
      merge(w, step, bits, lanes);
    } else {
      alignas(64) bits_for<Result> spare[warp_size];
      auto* const result = w.lanes_of<bits_for<Result>>(step.operands[0]);
      auto* const out = lanes == all_lanes ? result : spare;
#pragma omp simd
      for (unsigned lane = 0; lane < warp_size; ++lane) out[lane] = result_bits(Function{}(inputs[lane]...));
      if (lanes != all_lanes) blend(result, spare, lanes);
    }
  }
};

struct vector_operation {
  std::string_view names;
  std::array<handler, 3> by_level;
  std::size_t count;
  std::array<storage, 5> operands;
};

template <class Function, class Result, class... Inputs>
constexpr vector_operation describe(std::string_view names, Result (Function::*)(Inputs...) const) {
  using operation = lanewise<Function, Result, Inputs...>;
  return {names,
          {compiled_for<operation>(vector_level::baseline), compiled_for<operation>(vector_level::avx2),
           compiled_for<operation>(vector_level::avx512)},
          1 + sizeof...(Inputs),
          {held_as<Result>, held_as<Inputs>...}};
}

// The lambda's types say how the operands must be held. A 16-bit one is the low half of a u32.
template <class Function>
constexpr vector_operation op(std::string_view names, Function) {
  return describe(names, &Function::operator());
}

constexpr u32 raw(mask bits) { return static_cast<u32>(bits); }
constexpr u32 raw(float number) { return std::bit_cast<u32>(number); }
constexpr float as_float(u32 bits) { return std::bit_cast<float>(bits); }
constexpr float flushed(float a) {
  return as_float(raw(a) & ((raw(a) & 0x7f800000) == 0 ? 0x80000000 : ~0U));
}
constexpr s32 low_half(u32 a) { return static_cast<s32>(a << 16) >> 16; }

float extreme(float a, float b, bool larger) {
  const u32 tie = larger ? raw(a) & raw(b) : raw(a) | raw(b);
  const u32 ordered = a == b ? tie : (a < b) == larger ? raw(b) : raw(a);
  return as_float(std::isnan(a) ? raw(b) : std::isnan(b) ? raw(a) : ordered);
}

u32 to_bfloat(float a) { return std::isnan(a) ? 0x7fff : (raw(a) + 0x7fff + (raw(a) >> 16 & 1)) >> 16; }

// The exact sum is `sum + error`. Its two negations give a zero the sign that rounding down does.
float fma_rounded_down(float a, float b, float c) {
  const double product = double{a} * b;
  const double sum = -(-product - c);
  const double c_part = sum - product;
  const double error = (product - (sum - c_part)) + (c - c_part);
  const auto nearest = static_cast<float>(sum);
  const u32 too_high = (nearest - sum) - error > 0 || (std::isinf(nearest) && nearest > sum) ? 1 : 0;
  return as_float(raw(nearest) + (raw(nearest) >> 31 != 0 ? too_high : -too_high));
}

// Adding 0.5 leaves a subnormal half's digits, rounded, at the bottom of the fraction.
u32 to_half(float a) {
  const u32 magnitude = raw(a) & 0x7fffffff;
  const u32 subnormal = raw(as_float(magnitude) + 0.5F) - raw(0.5F);
  const u32 normal = std::min((magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13, 0x7c00U);
  return std::isnan(a) ? 0x7fff : (magnitude < 113U << 23 ? subnormal : normal) | (raw(a) >> 16 & 0x8000);
}

u32 permute(u32 a, u32 b, u32 selector) {
  const auto byte = [&](unsigned i) {
    const u32 choice = selector >> (4 * i);
    const u32 chosen = ((choice & 4) != 0 ? b : a) >> (8 * (choice & 3)) & 0xff;
    return ((choice & 8) != 0 ? (chosen >> 7) * 0xff : chosen) << (8 * i);
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

constexpr u32 field(u32 start, u32 length) {
  const u32 ones = ((1U << (length & 31)) - 1) | -u32{(length & 0xff) >= 32};
  return ones << (start & 31) & -u32{(start & 0xff) < 32};
}

// A double holds a 32-bit quotient exactly enough, and divides in vectors.
s64 quotient(double a, double b) { return b == 0 ? -1 : static_cast<s64>(a / (b == 0 ? 1 : b)); }

constexpr vector_operation vector_operations[] = {
    op("mov", [](mask a) { return a; }),
    op("not.pred", [](mask a) { return mask{~raw(a)}; }),
    op("and.pred", [](mask a, mask b) { return mask{raw(a) & raw(b)}; }),
    op("or.pred", [](mask a, mask b) { return mask{raw(a) | raw(b)}; }),
    op("xor.pred", [](mask a, mask b) { return mask{raw(a) ^ raw(b)}; }),
    op("mov unpack.b16.0", [](u32 a) { return a; }),
    op("mov", [](u64 a) { return a; }),
    op("selp", [](u32 a, u32 b, bool first) { return first ? a : b; }),
    op("selp", [](u64 a, u64 b, bool first) { return first ? a : b; }),
    op("pack.b16", [](u32 low, u32 high) { return (low & 0xffff) | high << 16; }),
    op("pack.b32", [](u32 low, u32 high) { return low | u64{high} << 32; }),
    op("unpack.b16.1", [](u32 a) { return a >> 16; }),
    op("unpack.b32.0 cvt.u32.u64 cvt.s32.s64", [](u64 a) { return static_cast<u32>(a); }),
    op("unpack.b32.1", [](u64 a) { return static_cast<u32>(a >> 32); }),
    op("cvt.u16.u32 cvt.u32.u16", [](u32 a) { return a & 0xffff; }),
    op("cvt.s32.s16 extend.s16", [](u32 a) { return low_half(a); }),
    op("cvt.u16.u8 cvt.u32.u8", [](u32 a) { return a & 0xff; }),
    op("cvt.u64.u32 extend.u32", [](u32 a) { return u64{a}; }),
    op("cvt.s64.s32 extend.s32", [](s32 a) { return s64{a}; }),
    op("cvt.s64.s32", [](u64 a) { return s64{static_cast<s32>(a)}; }),

    op("add.s32 add.u32 add.s16 add.u16", [](u32 a, u32 b) { return a + b; }),
    op("sub.s32 sub.u32 sub.s16 sub.u16", [](u32 a, u32 b) { return a - b; }),
    op("neg.s32", [](u32 a) { return -a; }),
    op("mul.lo.s32 mul.lo.u32 mul.lo.s16", [](u32 a, u32 b) { return a * b; }),
    op("mad.lo.s32 mad.lo.u32", [](u32 a, u32 b, u32 c) { return a * b + c; }),
    op("mul.hi.s32", [](s32 a, s32 b) { return static_cast<s32>(s64{a} * b >> 32); }),
    op("mul.hi.u32", [](u32 a, u32 b) { return static_cast<u32>(u64{a} * b >> 32); }),
    op("mul.wide.s32", [](s32 a, s32 b) { return s64{a} * b; }),
    op("mul.wide.u32", [](u32 a, u32 b) { return u64{a} * b; }),
    op("div.s32", [](s32 a, s32 b) { return static_cast<u32>(quotient(a, b)); }),
    op("div.u32", [](u32 a, u32 b) { return static_cast<u32>(quotient(a, b)); }),
    op("rem.s32", [](s32 a, s32 b) { return static_cast<u32>(a - quotient(a, b) * b); }),
    op("rem.u32", [](u32 a, u32 b) { return a - static_cast<u32>(quotient(a, b)) * b; }),
    op("min.s32", [](s32 a, s32 b) { return a < b ? a : b; }),
    op("max.s32", [](s32 a, s32 b) { return a < b ? b : a; }),
    op("min.u32", [](u32 a, u32 b) { return a < b ? a : b; }),
    op("max.u32", [](u32 a, u32 b) { return a < b ? b : a; }),
    op("and.b32 and.b16", [](u32 a, u32 b) { return a & b; }),
    op("or.b32 or.b16", [](u32 a, u32 b) { return a | b; }),
    op("xor.b32 xor.b16", [](u32 a, u32 b) { return a ^ b; }),
    op("not.b32", [](u32 a) { return ~a; }),
    op("shl.b32 shl.b16", [](u32 a, u32 b) { return a << (b & 31) & -u32{b < 32}; }),
    op("shr.u32 shr.b32", [](u32 a, u32 b) { return a >> (b & 31) & -u32{b < 32}; }),
    op("shr.s32", [](s32 a, u32 b) { return a >> (b < 31 ? b : 31); }),
    op("shr.u16 shr.b16", [](u32 a, u32 b) { return (a & 0xffff) >> (b & 31) & -u32{b < 32}; }),
    op("bfe.u32",
       [](u32 a, u32 start, u32 length) {
         return a >> (start & 31) & field(0, length) & -u32{(start & 0xff) < 32};
       }),
    op("bfi.b32", [](u32 a, u32 b, u32 start,
                     u32 length) { return b ^ ((b ^ a << (start & 31)) & field(start, length)); }),
    op("prmt.b32", [](u32 a, u32 b, u32 c) { return permute(a, b, c); }),

    op("add.s64 add.u64", [](u64 a, u64 b) { return a + b; }),
    op("sub.s64 sub.u64", [](u64 a, u64 b) { return a - b; }),
    op("mul.lo.s64 mul.lo.u64", [](u64 a, u64 b) { return a * b; }),
    op("mad.lo.s64 mad.lo.u64", [](u64 a, u64 b, u64 c) { return a * b + c; }),
    op("and.b64", [](u64 a, u64 b) { return a & b; }),
    op("or.b64", [](u64 a, u64 b) { return a | b; }),
    op("xor.b64", [](u64 a, u64 b) { return a ^ b; }),
    op("shl.b64", [](u64 a, u32 b) { return a << (u64{b} & 63) & -u64{b < 64}; }),
    op("shr.u64 shr.b64", [](u64 a, u32 b) { return a >> (u64{b} & 63) & -u64{b < 64}; }),
    op("shr.s64", [](s64 a, u32 b) { return a >> u64{b < 63 ? b : 63}; }),

    op("setp.eq.s32 setp.eq.u32 setp.eq.b32", [](u32 a, u32 b) { return a == b; }),
    op("setp.ne.s32 setp.ne.u32 setp.ne.b32", [](u32 a, u32 b) { return a != b; }),
    op("setp.eq.s16 setp.eq.b16", [](u32 a, u32 b) { return low_half(a ^ b) == 0; }),
    op("setp.ne.s16 setp.ne.b16", [](u32 a, u32 b) { return low_half(a ^ b) != 0; }),
    op("setp.lt.s32", [](s32 a, s32 b) { return a < b; }),
    op("setp.le.s32", [](s32 a, s32 b) { return a <= b; }),
    op("setp.gt.s32", [](s32 a, s32 b) { return a > b; }),
    op("setp.ge.s32", [](s32 a, s32 b) { return a >= b; }),
    op("setp.lt.u32", [](u32 a, u32 b) { return a < b; }),
    op("setp.le.u32", [](u32 a, u32 b) { return a <= b; }),
    op("setp.gt.u32", [](u32 a, u32 b) { return a > b; }),
    op("setp.ge.u32", [](u32 a, u32 b) { return a >= b; }),
    op("setp.eq.s64 setp.eq.u64 setp.eq.b64", [](u64 a, u64 b) { return a == b; }),
    op("setp.ne.s64 setp.ne.u64 setp.ne.b64", [](u64 a, u64 b) { return a != b; }),
    op("setp.lt.s64", [](s64 a, s64 b) { return a < b; }),
    op("setp.le.s64", [](s64 a, s64 b) { return a <= b; }),
    op("setp.gt.s64", [](s64 a, s64 b) { return a > b; }),
    op("setp.ge.s64", [](s64 a, s64 b) { return a >= b; }),
    op("setp.lt.u64", [](u64 a, u64 b) { return a < b; }),
    op("setp.ge.u64", [](u64 a, u64 b) { return a >= b; }),
    op("setp.eq.f32", [](float a, float b) { return a == b; }),
    op("setp.neu.f32", [](float a, float b) { return a != b; }),
    op("setp.lt.f32", [](float a, float b) { return a < b; }),
    op("setp.le.f32", [](float a, float b) { return a <= b; }),
    op("setp.gt.f32", [](float a, float b) { return a > b; }),
    op("setp.ge.f32", [](float a, float b) { return a >= b; }),
    op("setp.nan.f32", [](float a, float b) { return std::isunordered(a, b); }),
    op("setp.eq.ftz.f32", [](float a, float b) { return flushed(a) == flushed(b); }),
    op("setp.leu.f32", [](float a, float b) { return !(a > b); }),
    op("setp.geu.f32", [](float a, float b) { return !(a < b); }),

    op("add.f32 add.rn.f32", [](float a, float b) { return a + b; }),
    op("sub.f32 sub.rn.f32", [](float a, float b) { return a - b; }),
    op("mul.f32 mul.rn.f32", [](float a, float b) { return a * b; }),
    op("fma.rn.f32", [](float a, float b, float c) { return std::fma(a, b, c); }),
    op("fma.rm.f32", [](float a, float b, float c) { return fma_rounded_down(a, b, c); }),
    op("div.rn.f32 div.full.f32", [](float a, float b) { return a / b; }),
    op("rcp.rn.f32", [](float a) { return 1 / a; }),
    op("sqrt.rn.f32", [](float a) { return std::sqrt(a); }),
    op("neg.f32", [](u32 a) { return a ^ 0x80000000; }),
    op("abs.f32", [](u32 a) { return a & 0x7fffffff; }),
    op("min.f32", [](float a, float b) { return extreme(a, b, false); }),
    op("max.f32", [](float a, float b) { return extreme(a, b, true); }),
    op("max.ftz.f32", [](float a, float b) { return extreme(flushed(a), flushed(b), true); }),
    op("add.ftz.f32", [](float a, float b) { return flushed(flushed(a) + flushed(b)); }),
    op("sub.ftz.f32", [](float a, float b) { return flushed(flushed(a) - flushed(b)); }),
    op("mul.ftz.f32", [](float a, float b) { return flushed(flushed(a) * flushed(b)); }),
    op("fma.rn.ftz.f32",
       [](float a, float b, float c) { return flushed(std::fma(flushed(a), flushed(b), flushed(c))); }),
    op("ex2.approx.f32", [](float a) { return static_cast<float>(std::exp2(double{a})); }),
    op("ex2.approx.ftz.f32",
       [](float a) { return flushed(static_cast<float>(std::exp2(double{flushed(a)}))); }),
    op("add.f64 add.rn.f64", [](double a, double b) { return a + b; }),
    op("mul.f64 mul.rn.f64", [](double a, double b) { return a * b; }),
    op("fma.rn.f64", [](double a, double b, double c) { return std::fma(a, b, c); }),

    op("cvt.rn.f32.s32", [](s32 a) { return static_cast<float>(a); }),
    op("cvt.rn.f32.u32", [](u32 a) { return static_cast<float>(a); }),
    op("cvt.sat.f32.f32", [](float a) { return a > 0 ? (a < 1 ? a : 1) : 0; }),
    op("cvt.f32.bf16", [](u32 a) { return as_float(a << 16); }),
    op("cvt.rn.bf16.f32", [](float a) { return to_bfloat(a); }),
    op("cvt.rn.bf16x2.f32", [](float a, float b) { return to_bfloat(a) << 16 | to_bfloat(b); }),
    op("cvt.f32.f16", [](u32 a) { return from_half(a); }),
    op("cvt.rn.f16.f32", [](float a) { return to_half(a); }),
    op("cvt.rn.f16x2.f32", [](float a, float b) { return to_half(a) << 16 | to_half(b); }),
};

std::multimap<std::string_view, const vector_operation*> index_by_name() {
  std::multimap<std::string_view, const vector_operation*> index;
  for (const vector_operation& row : vector_operations) {
    for (std::string_view names = row.names; !names.empty();) index.emplace(next_word(names, ' '), &row);
  }
  return index;
}

vector_level best_vector_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return vector_level::baseline;
  }
  const bool has_512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                       __builtin_cpu_supports("avx512vl");
  return has_512 ? vector_level::avx512 : vector_level::avx2;
#else
  return vector_level::baseline;
#endif
}

}  // namespace

vector_level chosen_vector_level() {
  const char* const setting = std::getenv("MEDUSA_EMULATOR_VECTOR");
  if (setting == nullptr || *setting == '\0') return best_vector_level();
  constexpr std::string_view names[] = {"scalar", "baseline", "avx2", "avx512"};
  const auto* const found = std::ranges::find(names, setting);
  if (found == std::end(names)) {
    throw std::invalid_argument(
        fmt::format("MEDUSA_EMULATOR_VECTOR is \"{}\", not scalar, baseline, avx2 or avx512", setting));
  }
  return std::min(static_cast<vector_level>(found - names), best_vector_level());
}

handler find_vector_operation(std::string_view name, const instruction& step, vector_level level) {
  if (level == vector_level::scalar) return nullptr;
  static const auto& by_name = *new auto(index_by_name());  // kernels may be decoded while the process exits
  for (auto [next, end] = by_name.equal_range(name); next != end; ++next) {
    const vector_operation& candidate = *next->second;
    bool fits = candidate.count == step.count;
    for (std::size_t i = 0; fits && i < step.count; ++i)
      fits = candidate.operands[i] == step.operands[i].held;
    if (fits) return candidate.by_level[static_cast<std::size_t>(level) - 1];
  }
  return nullptr;
}

void run_scalar(const instruction& step, warp& w, u32 lanes) {
  for_each_lane(lanes, [&](unsigned lane) {
    u64 inputs[5] = {};
    for (unsigned i = 1; i < step.count; ++i) inputs[i - 1] = w.read(step.operands[i], lane);
    w.write(step.operands[0], lane, step.scalar(step.mode, inputs));
  });
}

}  // namespace medusa::emulator::ptx
