// Moves 16-byte packs of fp32, fp16 and bf16 numbers to and from fp32 registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace medusa::llm {

struct fp32 {
  static constexpr int per_word = 1;
  __device__ static void unpack(unsigned word, float* numbers) { numbers[0] = __uint_as_float(word); }
  __device__ static unsigned pack(const float* numbers) { return __float_as_uint(numbers[0]); }
};

struct fp16 {
  static constexpr int per_word = 2;
  __device__ static void unpack(unsigned word, float* numbers) {
    numbers[0] = __half2float(__ushort_as_half(word & 0xffff));
    numbers[1] = __half2float(__ushort_as_half(word >> 16));
  }
  __device__ static unsigned pack(const float* numbers) {
    const unsigned high = __half_as_ushort(__float2half_rn(numbers[1]));
    return high << 16 | __half_as_ushort(__float2half_rn(numbers[0]));
  }
};

struct bf16 {
  static constexpr int per_word = 2;
  __device__ static void unpack(unsigned word, float* numbers) {
    numbers[0] = __uint_as_float(word << 16);
    numbers[1] = __uint_as_float(word & 0xffff0000);
  }
  __device__ static unsigned pack(const float* numbers) {
    const unsigned high = __bfloat16_as_ushort(__float2bfloat16_rn(numbers[1]));
    return high << 16 | __bfloat16_as_ushort(__float2bfloat16_rn(numbers[0]));
  }
};

template <typename Format>
constexpr int per_pack = 4 * Format::per_word;

template <typename Format>
__device__ void unpack(uint4 pack, float* numbers) {
  Format::unpack(pack.x, numbers);
  Format::unpack(pack.y, numbers + Format::per_word);
  Format::unpack(pack.z, numbers + 2 * Format::per_word);
  Format::unpack(pack.w, numbers + 3 * Format::per_word);
}

template <typename Format>
__device__ uint4 pack(const float* numbers) {
  return {Format::pack(numbers), Format::pack(numbers + Format::per_word),
          Format::pack(numbers + 2 * Format::per_word), Format::pack(numbers + 3 * Format::per_word)};
}

}  // namespace medusa::llm
