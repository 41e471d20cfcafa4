#include "emulator/runtime/calls.hpp"

#include <cstdio>
#include <new>
#include <utility>

#include "emulator/runtime/device.hpp"
#include "emulator/runtime/driver.hpp"

namespace medusa::emulator::runtime {
namespace {

thread_local cudaError_t last_error = cudaSuccess;
thread_local bool per_thread_call = false;

}  // namespace

void fail(cudaError_t status) { throw failure(status); }

void not_emulated(const char* feature) {
  std::fprintf(stderr, "medusa emulator: not emulated: %s\n", feature);
  fail(cudaErrorNotSupported);
}

bool in_per_thread_call() { return per_thread_call; }

cudaError_t dispatch(needs needed, bool per_thread, void (*body)(const void*), const void* closure) {
  try {
    per_thread_call = per_thread;
    if (needed != needs::nothing) start_driver();
    if (needed == needs::context) ensure_context();
    body(closure);
    return cudaSuccess;
  } catch (const failure& error) {
    if (error.status() != cudaErrorNotReady) last_error = error.status();
    return error.status();
  } catch (const std::bad_alloc&) {
    return last_error = cudaErrorMemoryAllocation;
  }
}

MEDUSA_EXPORTED cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
MEDUSA_EXPORTED cudaError_t cudaPeekAtLastError() { return last_error; }

MEDUSA_EXPORTED const char* cudaGetErrorName(cudaError_t status) {
#define STATUS(name) \
  if (status == (name)) return #name;
#include "cuda_runtime_statuses.def"
#undef STATUS
  return "unrecognized error code";
}

// A status that the driver has too has the same number there.
MEDUSA_EXPORTED const char* cudaGetErrorString(cudaError_t status) {
  const char* text = nullptr;
  try {
    DRIVER(cuGetErrorString, 6000)(status, &text);
    return text;
  } catch (const failure&) {
    return cudaGetErrorName(status);
  }
}

}  // namespace medusa::emulator::runtime
