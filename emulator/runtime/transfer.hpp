// The runtime's descriptions of a copy, as the driver's.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace medusa::emulator::runtime {

[[nodiscard]] CUDA_MEMCPY3D to_driver(const cudaMemcpy3DParms& copy);
[[nodiscard]] cudaMemcpy3DParms from_driver(const CUDA_MEMCPY3D& copy);
[[nodiscard]] cudaMemcpy3DParms linear_copy(void* to, const void* from, size_t size, cudaMemcpyKind kind);

// The address of `size` bytes at `offset` in a __device__ variable, for a copy of this kind to or from it.
[[nodiscard]] void* symbol_destination(const void* symbol, size_t size, size_t offset, cudaMemcpyKind kind);
[[nodiscard]] void* symbol_source(const void* symbol, size_t size, size_t offset, cudaMemcpyKind kind);

}  // namespace medusa::emulator::runtime
