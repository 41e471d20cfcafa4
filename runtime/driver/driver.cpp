#include "runtime/driver/driver.hpp"

namespace medusa {
namespace {

std::string describe(const char* call, CUresult status) {
  const char* name = nullptr;
  if (MEDUSA_TRY(cuGetErrorName, status, &name) != CUDA_SUCCESS) name = "an unknown status";
  return fmt::format("{} failed with {} ({})", call, name, static_cast<int>(status));
}

}  // namespace

driver_error::driver_error(const char* call, CUresult status)
    : error(describe(call, status)), status_(status) {}

CUcontext current_context() {
  CUcontext context = nullptr;
  if (MEDUSA_FUNCTION(cuCtxGetCurrent) == nullptr) return nullptr;
  const CUresult status = MEDUSA_TRY(cuCtxGetCurrent, &context);
  if (status != CUDA_ERROR_NOT_INITIALIZED) check_status("cuCtxGetCurrent", status);
  return context;
}

void relax_capture_mode_for_good() {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  MEDUSA_CLEAN(cuThreadExchangeStreamCaptureMode, &mode);
}

relaxed_capture_scope::relaxed_capture_scope(std::nothrow_t) {
  MEDUSA_CLEAN(cuThreadExchangeStreamCaptureMode, &mode_);
}
relaxed_capture_scope::relaxed_capture_scope() { MEDUSA_CUDA(cuThreadExchangeStreamCaptureMode, &mode_); }
relaxed_capture_scope::~relaxed_capture_scope() { MEDUSA_CLEAN(cuThreadExchangeStreamCaptureMode, &mode_); }

context_scope::context_scope(CUcontext context) { MEDUSA_CUDA(cuCtxPushCurrent, context); }

context_scope::~context_scope() {
  CUcontext popped = nullptr;
  MEDUSA_CLEAN(cuCtxPopCurrent, &popped);
}

void destroy_executable(CUgraphExec exec) {
  const relaxed_capture_scope scope(std::nothrow);
  MEDUSA_CLEAN(cuGraphExecDestroy, exec);
}

void graph_destroyer::operator()(CUgraph graph) const {
  const relaxed_capture_scope scope(std::nothrow);
  MEDUSA_CLEAN(cuGraphDestroy, graph);
}

}  // namespace medusa
