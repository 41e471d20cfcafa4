// What the timed program needs of the driver.
#pragma once

#include <cuda.h>

#include <string>

#include "support/error.hpp"

#define BENCH_CUDA(function, ...) ::medusa::bench::check(#function, function(__VA_ARGS__))

namespace medusa::bench {

inline void check(const char* call, CUresult status) {
  if (status == CUDA_SUCCESS) return;
  const char* name = "an unknown error";
  cuGetErrorName(status, &name);
  fail("{} failed with {}", call, name);
}

inline CUdeviceptr allocate(std::size_t bytes) {
  CUdeviceptr address = 0;
  BENCH_CUDA(cuMemAlloc, &address, bytes);
  return address;
}

}  // namespace medusa::bench
