// Kernels whose globals and tables hold pointers.

#include "tests/starts/kernels.hpp"

extern "C" {

__device__ unsigned fallback[words];
__device__ unsigned other[words];
__device__ unsigned* current = fallback + 1;
__device__ unsigned* steady = other;

__global__ void point_at(unsigned* target) { current = target; }
__global__ void point_at_other() { current = other; }
__global__ void count_through_steady() { steady[threadIdx.x] += threadIdx.x + 1; }
__global__ void read_current(unsigned* out) { out[threadIdx.x] = current[threadIdx.x / 2] + 1; }

__global__ void read_row(unsigned* out, const packed_arguments* row) {
  out[threadIdx.x] = out[threadIdx.x] * 3 + row->out[threadIdx.x] + row->tag;
}

__global__ void take_numbers(unsigned* out, unsigned low, unsigned high) { out[threadIdx.x] = low ^ high; }

}  // extern "C"
