// Kernels for the driver contract tests.

#include "self_test/kernels.cuh"

extern "C" {

__global__ void spin_until_set(const volatile unsigned* flag) {
  while (*flag == 0) {
  }
}
}
