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

inline CUstream open_gpu() {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  BENCH_CUDA(cuInit, 0);
  BENCH_CUDA(cuDevicePrimaryCtxRetain, &context, 0);
  BENCH_CUDA(cuCtxSetCurrent, context);
  BENCH_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return stream;
}

inline CUdeviceptr allocate(std::size_t bytes) {
  CUdeviceptr address = 0;
  BENCH_CUDA(cuMemAlloc, &address, bytes);
  return address;
}

}  // namespace medusa::bench
