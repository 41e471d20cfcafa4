// Each kernel folds its arguments into a sum, which tells whether a graph ran as it was captured.
#include "benchmarks/kernels.hpp"

template <int Bytes>
struct words {
  unsigned long long at[Bytes / 8];
};

#define DEFINE_KERNEL(name, bytes, unused)                                                                 \
  extern "C" __global__ void name(unsigned long long* sum, unsigned long long tokens, words<bytes - 16>) { \
    if (blockIdx.x == 0 && threadIdx.x == 0) *sum = *sum * 31 + tokens + bytes;                            \
  }
MEDUSA_BENCH_KERNELS(DEFINE_KERNEL)
