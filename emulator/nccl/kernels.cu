// Copies between the program's buffers and a communicator's staging memory. Both kernels fault when
// their arguments come from another process, as NCCL's do.

#include "emulator/nccl/staging.hpp"

namespace medusa::emulator::nccl {

using size = unsigned long long;

static __device__ void copy(unsigned char* to, const unsigned char* from, size bytes) {
  const bool aligned = (reinterpret_cast<size>(to) | reinterpret_cast<size>(from)) % sizeof(uint4) == 0;
  const size vectors = aligned ? bytes / sizeof(uint4) : 0;
  for (size at = threadIdx.x; at < vectors; at += blockDim.x)
    reinterpret_cast<uint4*>(to)[at] = reinterpret_cast<const uint4*>(from)[at];
  for (size at = vectors * sizeof(uint4) + threadIdx.x; at < bytes; at += blockDim.x) to[at] = from[at];
}

extern "C" __global__ void nccl_pack(const staging_view* view, const void* owner, unsigned char* buffer,
                                     size offset, size bytes) {
  if (view->owner != owner) __trap();
  copy(view->bytes + offset, buffer, bytes);
}

// Where NCCL's kernel would wait for ever, this one faults, so that nothing reads a missing result.
extern "C" __global__ void nccl_unpack(const staging_view* view, const void* owner, unsigned char* buffer,
                                       size offset, size bytes) {
  if (view->owner != owner) __trap();
  const staging_state state = *reinterpret_cast<const staging_state*>(view->bytes);
  if (state == aborted) return;
  if (state != results_ready) __trap();
  copy(buffer, view->bytes + offset, bytes);
}

}  // namespace medusa::emulator::nccl
