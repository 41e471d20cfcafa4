// What happens around every call. Calls fail by throwing, and the entry point keeps the status.
#pragma once

#include <cuda_runtime_api.h>

#include <exception>

namespace medusa::emulator::runtime {

// This library's version of CUDA, such as 12090.
extern const int runtime_version;

class failure : public std::exception {
 public:
  explicit failure(cudaError_t status) : status_(status) {}
  [[nodiscard]] cudaError_t status() const { return status_; }

 private:
  cudaError_t status_;
};

[[noreturn]] void fail(cudaError_t status);
[[noreturn]] void not_emulated(const char* feature);

inline void require(bool condition, cudaError_t status = cudaErrorInvalidValue) {
  if (!condition) fail(status);
}

template <class T>
T& given(T* pointer) {
  require(pointer != nullptr);
  return *pointer;
}

// What is set up before a call's body runs.
enum class needs { nothing, driver, context };

// Runs body(closure), and returns its status. `per_thread` marks a _ptds or _ptsz entry point.
cudaError_t dispatch(needs needed, bool per_thread, void (*body)(const void*), const void* closure);

template <class Body>
cudaError_t call(needs needed, bool per_thread, const Body& body) {
  return dispatch(
      needed, per_thread, [](const void* closure) { (*static_cast<const Body*>(closure))(); }, &body);
}

[[nodiscard]] bool in_per_thread_call();

}  // namespace medusa::emulator::runtime

// For the few functions that are not rows of entry_points.def.
#define MEDUSA_EXPORTED extern "C" __attribute__((visibility("default")))
