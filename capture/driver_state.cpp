#include "capture/driver_state.hpp"

#include <ranges>

namespace medusa {
namespace {

// The driver has no getter for the contexts below the current one, so they are popped and pushed back.
std::vector<CUcontext> context_stack() {
  std::vector<CUcontext> stack;
  for (CUcontext top = nullptr;
       current_context() != nullptr && MEDUSA_TRY(cuCtxPopCurrent, &top) == CUDA_SUCCESS;)
    stack.push_back(top);
  for (CUcontext one : std::views::reverse(stack)) MEDUSA_CUDA(cuCtxPushCurrent, one);
  return stack;
}

}  // namespace

driver_state::driver_state(const device_table& devices) {
  read_thread();
  for (std::uint32_t device = 0, count = devices.count(); device < count; ++device) {
    if (CUcontext context = devices.context_or_null(device)) read_gpu(devices.at(device).ordinal, context);
  }
}

void driver_state::read_thread() {
  values_[{"the current context"}] = address_of(current_context());
  std::uint64_t& stack = values_[{"the stack of contexts"}];
  for (CUcontext one : context_stack()) stack = stack * 31 + address_of(one);

  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  if (MEDUSA_TRY(cuThreadExchangeStreamCaptureMode, &mode) != CUDA_SUCCESS) return;
  values_[{"the thread's stream capture mode"}] = mode;
  MEDUSA_CUDA(cuThreadExchangeStreamCaptureMode, &mode);
}

void driver_state::read_gpu(CUdevice ordinal, CUcontext context) {
  const context_scope scope(context);
  if (unsigned flags = 0; MEDUSA_TRY(cuCtxGetFlags, &flags) == CUDA_SUCCESS)
    values_[{"the context's flags", ordinal}] = flags;
  if (CUfunc_cache config{}; MEDUSA_TRY(cuCtxGetCacheConfig, &config) == CUDA_SUCCESS)
    values_[{"the context's cache configuration", ordinal}] = config;

  CUmemoryPool pool = nullptr;
  if (MEDUSA_TRY(cuDeviceGetMemPool, &pool, ordinal) != CUDA_SUCCESS) return;
  values_[{"the current memory pool", ordinal}] = address_of(pool);
  if (cuuint64_t bytes = 0;
      MEDUSA_TRY(cuMemPoolGetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &bytes) == CUDA_SUCCESS)
    values_[{"the release threshold of the memory pool", ordinal}] = bytes;
}

std::optional<std::string> driver_state::difference_from(const driver_state& earlier) const {
  for (const auto& [which, value] : values_) {
    const auto before = earlier.values_.find(which);
    if (before == earlier.values_.end() || before->second == value) continue;
    return which.ordinal ? fmt::format("{} on GPU {}", which.name, *which.ordinal) : std::string(which.name);
  }
  return std::nullopt;
}

}  // namespace medusa
