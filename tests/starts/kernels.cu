#include "tests/starts/kernels.hpp"

#ifndef FACTOR
#define FACTOR 31
#endif

extern "C" {

__device__ unsigned device_words[words];
__constant__ unsigned constant_words[words];
__device__ unsigned unnamed_words[words];  // the host never asks for its address

// Its result depends on the order of its calls.
__global__ void mix(unsigned* out, const unsigned* in, unsigned addend) {
  if (blockIdx.x == 0) out[threadIdx.x] = out[threadIdx.x] * FACTOR + in[threadIdx.x] + addend;
}

__global__ void store(unsigned* out, unsigned value) { out[threadIdx.x] = value + threadIdx.x; }

__global__ void mix_struct(mix_arguments given) {
  given.out[threadIdx.x] = given.out[threadIdx.x] * FACTOR + given.in[threadIdx.x] + given.addend;
}

__global__ void mix_packed(packed_arguments given) { given.out[threadIdx.x] += given.tag; }

__global__ void mix_table(unsigned* out, const unsigned* const* table, int rows) {
  for (int row = 0; row < rows; ++row) out[threadIdx.x] = out[threadIdx.x] * FACTOR + table[row][threadIdx.x];
}

// A tensor map starts with its address.
__global__ void mix_tensor_map(unsigned* out, const __grid_constant__ tensor_map_bytes map) {
  out[threadIdx.x] += reinterpret_cast<const unsigned*>(map.opaque[0])[threadIdx.x];
}

__global__ void mix_globals(unsigned* out) {
  out[threadIdx.x] = out[threadIdx.x] * FACTOR + device_words[threadIdx.x] * 7 + constant_words[threadIdx.x];
}

__global__ void count_in_global() { ++device_words[threadIdx.x]; }

__global__ void publish_global(unsigned** out) { *out = unnamed_words; }

__global__ void mix_shared(unsigned* out, unsigned offset) {
  extern __shared__ unsigned shared[];
  shared[offset + threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[threadIdx.x] += shared[offset + words - 1 - threadIdx.x];
}

// The sum is rounded differently for each order in which the threads add.
__global__ void add_atomically(float* sums) {
  for (unsigned i = 0; i < words; ++i)
    atomicAdd(&sums[i],
              1.0F / static_cast<float>(1 + (blockIdx.x * blockDim.x + threadIdx.x) * (i + 3) % 997));
}

}  // extern "C"
