#include "tests/emulator/runtime/kernels.hpp"

namespace medusa::testing {

__device__ unsigned table[4] = {1, 2, 3, 4};
__managed__ unsigned managed = 10;

__global__ void append(unsigned* word, unsigned digit) { *word = *word * 10 + digit; }
__global__ void sum_table(unsigned* word) { *word = table[0] + table[1] + table[2] + table[3]; }
__global__ void double_managed() { managed *= 2; }

__global__ void use_shared(unsigned* word, unsigned bytes) {
  extern __shared__ unsigned shared[];
  volatile unsigned* last = shared + bytes / sizeof(unsigned) - 1;
  *last = bytes;
  *word = *last;
}

const void* append_kernel() { return reinterpret_cast<const void*>(append); }
const void* use_shared_kernel() { return reinterpret_cast<const void*>(use_shared); }
const void* table_symbol() { return &table; }

void launch_append(unsigned* word, unsigned digit, cudaStream_t stream, unsigned threads) {
  append<<<1, threads, 0, stream>>>(word, digit);
}

void launch_use_shared(unsigned* word, unsigned bytes) { use_shared<<<1, 1, bytes>>>(word, bytes); }
void launch_sum_table(unsigned* word) { sum_table<<<1, 1>>>(word); }

unsigned change_managed_variable() {
  managed += 1;
  double_managed<<<1, 1>>>();
  cudaDeviceSynchronize();
  return managed;
}

}  // namespace medusa::testing
