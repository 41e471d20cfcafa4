// The kernels and variables that nvcc's generated code registers. An image loads at its first use.
#pragma once

#include <cuda.h>

#include <cstddef>

namespace medusa::emulator::runtime {

// `entry` is a __global__ function's host address, or already a kernel's handle.
[[nodiscard]] CUkernel kernel_of(const void* entry);

// Null if the kernel is not one of this library's.
[[nodiscard]] const void* entry_of(CUkernel kernel);

struct device_variable {
  CUdeviceptr address = 0;
  std::size_t size = 0;
};

// The current context's copy.
[[nodiscard]] device_variable variable_of(const void* symbol);

}  // namespace medusa::emulator::runtime
