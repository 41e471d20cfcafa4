// A kernel for each function of programs.hpp.
#include "tests/emulator/ptx/programs.hpp"

using namespace medusa::testing::programs;

#define MEDUSA_KERNEL(program)                                                  \
  extern "C" __global__ void run_##program(const u64* in, u64* out) {           \
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;                   \
    program(in[3 * i], in[3 * i + 1], in[3 * i + 2], {out + most_results * i}); \
  }

MEDUSA_KERNEL(integers)
MEDUSA_KERNEL(floats)
MEDUSA_KERNEL(halves)
MEDUSA_KERNEL(control)
MEDUSA_KERNEL(functions)
