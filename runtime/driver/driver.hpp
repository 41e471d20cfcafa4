// Calls to the real driver.
//
//   MEDUSA_CUDA(cuMemMap, ...)     throws driver_error
//   MEDUSA_TRY(cuMemMap, ...)      returns the status
//   MEDUSA_CLEAN(cuMemUnmap, ...)  ignores a failure; for releasing and undoing, where nobody could handle
//   one
#pragma once

#include <cuda.h>

#include <cstdint>
#include <memory>
#include <new>
#include <type_traits>

#include "runtime/driver/entry_points.hpp"
#include "support/error.hpp"

namespace medusa {

class driver_error : public error {
 public:
  driver_error(const char* call, CUresult status);
  [[nodiscard]] CUresult status() const { return status_; }

 private:
  CUresult status_;
};

inline void check_status(const char* call, CUresult status) {
  if (status != CUDA_SUCCESS) throw driver_error(call, status);
}

template <typename... Parameters>
CUresult call_driver(CUresult (*function)(Parameters...), std::type_identity_t<Parameters>... arguments) {
  return function == nullptr ? CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER : function(arguments...);
}

#define MEDUSA_TRY(name, ...) ::medusa::call_driver(MEDUSA_FUNCTION(name) __VA_OPT__(, ) __VA_ARGS__)
#define MEDUSA_CUDA(name, ...) ::medusa::check_status(#name, MEDUSA_TRY(name, __VA_ARGS__))
// A call can return an error that earlier work left behind, so MEDUSA_CLEAN tries a second time.
#define MEDUSA_CLEAN(name, ...) \
  for (int tries = 0; tries < 2 && MEDUSA_TRY(name, __VA_ARGS__) != CUDA_SUCCESS;) ++tries

[[nodiscard]] CUcontext current_context();

// Medusa's own threads call this once, so that none of their calls can invalidate a program's stream capture.
void relax_capture_mode_for_good();

// While it lives, this thread's driver calls do not invalidate stream captures on other threads.
class relaxed_capture_scope {
 public:
  relaxed_capture_scope();
  // For releasing something, which has to go ahead even if the mode cannot be changed.
  explicit relaxed_capture_scope(std::nothrow_t);
  ~relaxed_capture_scope();
  relaxed_capture_scope(const relaxed_capture_scope&) = delete;
  relaxed_capture_scope& operator=(const relaxed_capture_scope&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// While it lives, a context is current on this thread, and the capture mode is relaxed as above.
class context_scope {
 public:
  explicit context_scope(CUcontext context);
  ~context_scope();
  context_scope(const context_scope&) = delete;
  context_scope& operator=(const context_scope&) = delete;

 private:
  relaxed_capture_scope relaxed_;
};

// Destroying a graph of either kind can invalidate a stream capture, so these do it in the relaxed mode.
void destroy_executable(CUgraphExec exec);
struct graph_destroyer {
  void operator()(CUgraph graph) const;
};
using owned_graph = std::unique_ptr<CUgraph_st, graph_destroyer>;

[[nodiscard]] inline std::uint64_t address_of(const void* pointer) {
  return reinterpret_cast<std::uint64_t>(pointer);
}
[[nodiscard]] inline void* pointer_to(std::uint64_t address) { return reinterpret_cast<void*>(address); }

}  // namespace medusa
