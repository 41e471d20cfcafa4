// Every function of the runtime API as a named error. These are weak, so the emulated ones replace them.

#include "emulator/runtime/calls.hpp"

namespace medusa::emulator::runtime {

static cudaError_t refuse(const char* name) {
  return call(needs::nothing, false, [&] { not_emulated(name); });
}

#define FUNCTION(name)                                                                  \
  __attribute__((weak, visibility("default"))) cudaError_t name##_refused() asm(#name); \
  cudaError_t name##_refused() { return refuse(#name); }
#include "cuda_runtime_functions.def"

// Those that cuda_runtime_api.h does not declare, or only did in CUDA 12.
FUNCTION(cudaProfilerStart)
FUNCTION(cudaProfilerStop)
FUNCTION(cudaMemAdvise_v2)
FUNCTION(cudaMemPrefetchAsync_v2)
FUNCTION(cudaMemPrefetchAsync_v2_ptsz)
FUNCTION(cudaLaunchCooperativeKernelMultiDevice)
FUNCTION(cudaSignalExternalSemaphoresAsync_v2)
FUNCTION(cudaWaitExternalSemaphoresAsync_v2)

}  // namespace medusa::emulator::runtime
