// Functions that nvcc compiles for the emulator and the host's compiler for comparison.
// Each takes three words of arbitrary bits, and appends its results to a list.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MEDUSA_PROGRAM __device__ inline
#define MEDUSA_CALLED __device__ __noinline__ inline
#define MEDUSA_EITHER(device, host) (device)
#else
#define MEDUSA_PROGRAM inline
#define MEDUSA_CALLED inline
#define MEDUSA_EITHER(device, host) (host)
#endif

namespace medusa::testing::programs {

using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s32 = std::int32_t;
using s64 = std::int64_t;

constexpr int most_results = 64;

template <class To, class From>
MEDUSA_PROGRAM To bits_as(From from) {
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// Every NaN is recorded alike, because the host's need not be the GPU's.
struct results {
  u64* next;

  template <class Integer>
  MEDUSA_PROGRAM void add(Integer value) {
    *next++ = static_cast<u64>(+value);
  }
  MEDUSA_PROGRAM void add(double value) { *next++ = std::isnan(value) ? ~u64{0} : bits_as<u64>(value); }
  MEDUSA_PROGRAM void add(float value) { add(static_cast<double>(value)); }
  MEDUSA_PROGRAM void add(__half value) { add(__half2float(value)); }
  MEDUSA_PROGRAM void add(__nv_bfloat16 value) { add(__bfloat162float(value)); }
};

template <class Signed, class Unsigned>
MEDUSA_PROGRAM void integers_of(Unsigned a, Unsigned b, Unsigned c, results& out) {
  const auto x = static_cast<Signed>(a);
  const auto y = static_cast<Signed>(b);
  const unsigned shift = c % (8 * sizeof a);
  out.add(static_cast<Unsigned>(1U * a * b + c));
  out.add(static_cast<Unsigned>((a - b) ^ (~c | (a & b))));
  out.add(b == 0 ? 0 : a / b + a % b);
  out.add(y == 0 || y == -1 ? 0 : x / y ^ x % y);
  out.add(x / 7 + x % 10);
  out.add(static_cast<Unsigned>(1U * a << shift));
  out.add(x >> shift);
  out.add(a >> shift);
  out.add(x < y ? x : y);
  out.add((a > b) + 2 * (x >= y) + 4 * (a == c));
}

MEDUSA_PROGRAM void integers(u64 a, u64 b, u64 c, results out) {
  integers_of<std::int8_t, std::uint8_t>(a, b, c, out);
  integers_of<std::int16_t, std::uint16_t>(a, b, c, out);
  integers_of<s32, u32>(a, b, c, out);
  integers_of<s64, u64>(a, b, c, out);
  const __uint128_t wide = (static_cast<__uint128_t>(a) << 64 | b) * c + a;
  out.add(static_cast<u64>(wide >> 64));
  out.add(static_cast<u64>(static_cast<__int128_t>(static_cast<s64>(a)) * static_cast<s64>(b) >> 64));
  out.add(s64{static_cast<s32>(a)} * static_cast<s32>(b));
  out.add(MEDUSA_EITHER(__popcll(a), __builtin_popcountll(a)));
  out.add(MEDUSA_EITHER(__clzll(a), a == 0 ? 64 : __builtin_clzll(a)));
  out.add(MEDUSA_EITHER(__ffs(a), __builtin_ffs(static_cast<s32>(a))));
  out.add(MEDUSA_EITHER(__byte_perm(a, 0, 0x0123), __builtin_bswap32(a)));
  out.add(MEDUSA_EITHER(__funnelshift_r(a, b, c), static_cast<u32>((b << 32 | u32(a)) >> (c & 31))));
}

#ifndef __CUDACC__
template <class Compute>
auto rounded(int direction, Compute compute) {
  std::fesetround(direction);
  const volatile auto result = compute();
  std::fesetround(FE_TONEAREST);
  return +result;
}
#endif

#define MEDUSA_ROUNDED(device, direction, host) \
  MEDUSA_EITHER(device, rounded(direction, [&] { return host; }))

template <class Float>
MEDUSA_PROGRAM void floats_of(Float a, Float b, Float c, results& out) {
  out.add(a + b);
  out.add(a - b);
  out.add(a * b);
  out.add(a / b);
  out.add(std::fma(a, b, c));
  out.add(std::sqrt(a));
  out.add(-std::fabs(a));
  out.add(std::copysign(a, b));
  out.add(std::floor(a));
  out.add(std::ceil(a));
  out.add(std::trunc(a));
  out.add(std::rint(a));
  // Adding zero removes the cases that C leaves open: signalling NaNs, and zeros of both signs.
  out.add(std::fmin(a + 0, b + 0));
  out.add(std::fmax(a + 0, b + 0));
  out.add((a < b) + 2 * !(a >= b) + 4 * (a == c) + 8 * (a != c) + 16 * (std::isinf(a) ? 1 : 0));
  out.add(std::fabs(a) < 2e9F ? static_cast<s32>(a) : 0);
  out.add(a >= 0 && a < 1e19F ? static_cast<u64>(a) : 0);
}

MEDUSA_PROGRAM void floats(u64 a, u64 b, u64 c, results out) {
  const auto x = bits_as<float>(a);
  const auto y = bits_as<float>(b);
  const auto z = bits_as<float>(c);
  const auto p = bits_as<double>(a);
  const auto q = bits_as<double>(b);
  floats_of(x, y, z, out);
  floats_of(p, q, bits_as<double>(c), out);
  out.add(static_cast<float>(p));
  out.add(static_cast<float>(a));
  out.add(static_cast<float>(static_cast<s32>(a)));
  out.add(static_cast<float>(static_cast<u32>(a)));
  out.add(static_cast<double>(static_cast<s64>(a)));
  out.add(MEDUSA_ROUNDED(__fadd_rd(x, y), FE_DOWNWARD, x + y));
  out.add(MEDUSA_ROUNDED(__fmul_ru(x, y), FE_UPWARD, x * y));
  out.add(MEDUSA_ROUNDED(__fdiv_rz(x, y), FE_TOWARDZERO, x / y));
  out.add(MEDUSA_ROUNDED(__fmaf_rd(x, y, z), FE_DOWNWARD, std::fma(x, y, z)));
  out.add(MEDUSA_ROUNDED(__dadd_ru(p, q), FE_UPWARD, p + q));
  out.add(MEDUSA_ROUNDED(__dmul_rz(p, q), FE_TOWARDZERO, p * q));
  out.add(MEDUSA_ROUNDED(__double2float_ru(p), FE_UPWARD, static_cast<float>(p)));
  out.add(MEDUSA_ROUNDED(__ll2float_rd(a), FE_DOWNWARD, static_cast<float>(static_cast<s64>(a))));
}

template <class Pair>
MEDUSA_PROGRAM void halves_of(const Pair& a, const Pair& b, results& out) {
  out.add(__hadd(a.x, b.x));
  out.add(__hsub(a.x, b.x));
  out.add(__hmul(a.x, b.x));
  out.add(__hmax(a.x, b.x));
  out.add(__hneg(a.x));
  out.add(__habs(a.x));
  out.add(__hlt(a.x, b.x) + 2 * __hgeu(a.y, b.y) + 4 * __hisnan(a.y));
  out.add(__hadd2(a, b).y);
  out.add(__hmul2(a, b).x);
  out.add(__hmin2(a, b).y);
  out.add(__hle2_mask(a, b));
}

// The host's side of these is the toolkit's own software arithmetic.
MEDUSA_PROGRAM void halves(u64 a, u64 b, u64 c, results out) {
  halves_of(bits_as<__half2>(a), bits_as<__half2>(b), out);
  halves_of(bits_as<__nv_bfloat162>(a), bits_as<__nv_bfloat162>(b), out);
  const auto x = bits_as<float>(c);
  const auto y = bits_as<float>(b);
  out.add(__float2half_rn(x));
  out.add(__float2half_rz(x));
  out.add(__float2half_rd(x));
  out.add(__float2half_ru(x));
  out.add(__double2half(bits_as<double>(c)));
  out.add(__floats2half2_rn(x, y).y);
  out.add(__int2half_rn(static_cast<s32>(a)));
  out.add(__half2int_rz(bits_as<__half>(a)));
  out.add(__float2bfloat16_rn(x));
  out.add(__float2bfloat16_rz(x));
  out.add(__floats2bfloat162_rn(x, y).y);
  for (int format = 0; format < 2; ++format) {
    const auto kind = format == 0 ? __NV_E4M3 : __NV_E5M2;
    out.add(__half(__nv_cvt_fp8_to_halfraw(__nv_cvt_float_to_fp8(x, __NV_SATFINITE, kind), kind)));
    out.add(__half(__nv_cvt_fp8_to_halfraw(static_cast<__nv_fp8_storage_t>(a), kind)));
  }
}

struct record {
  char tag;
  short parts[5];
  u64 total;
};

MEDUSA_CALLED u32 collatz_steps(u32 start) {
  u32 steps = 0;
  for (u64 n = start; n > 1; ++steps) {
    if (steps == 60) return 1000;
    n = n % 2 == 0 ? n / 2 : 3 * n + 1;
  }
  return steps;
}

MEDUSA_CALLED record advanced(record given, unsigned index, u32* calls) {
  ++*calls;
  given.parts[index % 5] = static_cast<short>(collatz_steps(index));
  given.total += given.parts[(index + 1) % 5] + given.tag;
  return given;
}

MEDUSA_PROGRAM void control(u64 a, u64 b, u64 c, results out) {
  record state{static_cast<char>(a & 63), {1, -2, 3, -4, 5}, b};
  u32 calls = 0;
  u32 table[16];
  for (u32 i = 0; i < 16; ++i) table[i] = i * static_cast<u32>(c);
  for (u64 rest = a; rest != 0; rest >>= 4) {
    switch (rest & 15) {
      case 0: continue;
      case 1: state = advanced(state, rest >> 4 & 255, &calls); break;
      case 2: table[rest >> 4 & 15] ^= calls; [[fallthrough]];
      case 3: state.total *= 3; break;
      case 4: state.total += collatz_steps(table[rest >> 8 & 15] & 1023); break;
      case 5: rest >>= 8; break;
      case 6: state.total ^= table[state.total & 15]; break;
      default: ++table[rest & 15];
    }
    if (calls == 3) break;
  }
  out.add(state.total);
  out.add(state.parts[b % 5]);
  out.add(table[c % 16]);
  out.add(calls);
}

// Unlike the others, these agree only to within rounding. They have no zeros near their inputs.
template <class Float>
MEDUSA_PROGRAM void functions_of(Float small, Float large, results& out) {
  out.add(std::exp(small));
  out.add(std::log(large + 2));
  out.add(std::sin(large) + 2);
  out.add(std::cos(small) + 2);
  out.add(std::tanh(small) + 2);
  out.add(std::erf(small) + 2);
  out.add(std::atan2(large + 1, small));
  out.add(std::pow(large + 1, small));
  out.add(std::fmod(large, small + 5) + 1);
  out.add(std::cbrt(large + 1));
}

MEDUSA_PROGRAM void functions(u64 a, u64 b, u64, results out) {
  const float small = static_cast<float>(a % 8001) / 1000 - 4;
  const auto large = static_cast<float>(b % 10'000'000);
  functions_of<float>(small, large, out);
  out.add(MEDUSA_EITHER(__expf(small), std::exp(small)));
  out.add(MEDUSA_EITHER(__logf(large + 2), std::log(large + 2)));
  out.add(MEDUSA_EITHER(__sinf(small), std::sin(small)) + 2);
  out.add(MEDUSA_EITHER(__fdividef(1, small + 5), 1 / (small + 5)));
  out.add(MEDUSA_EITHER(rsqrtf(large + 1), 1 / std::sqrt(large + 1)));
  functions_of<double>(small, large, out);
}

constexpr int single_precision_functions = 15;

}  // namespace medusa::testing::programs
