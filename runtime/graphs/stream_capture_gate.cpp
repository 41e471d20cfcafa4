#include "runtime/graphs/stream_capture_gate.hpp"

#include <algorithm>
#include <optional>

#include "support/scope_exit.hpp"

namespace medusa {

std::optional<stream_capture> stream_capture_of(CUstream stream) {
  if (stream == CU_STREAM_LEGACY) return std::nullopt;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  MEDUSA_CUDA(cuStreamGetCaptureInfo, stream, &status, &id, nullptr, nullptr, nullptr, nullptr);
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return std::nullopt;
  return stream_capture{id, status == CU_STREAM_CAPTURE_STATUS_ACTIVE};
}

stream_capture_gate::stream_key stream_capture_gate::key_of(CUstream stream) {
  return {stream, stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id()};
}

CUresult stream_capture_gate::open(CUstream stream, const std::function<CUresult()>& begin) {
  // If the driver does not tell the context, it stays null, and this stream capture counts for every context.
  CUcontext context = nullptr;
  MEDUSA_TRY(cuStreamGetCtx, stream, &context);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return synchronizing_[context] == 0; });
  const CUresult status = begin();
  if (status == CUDA_SUCCESS) open_[key_of(stream)] = context;
  is_any_open_ = !open_.empty();
  return status;
}

void stream_capture_gate::close(CUstream stream) {
  const std::lock_guard lock(mutex_);
  if (open_.erase(key_of(stream)) != 0) changed_.notify_all();
  is_any_open_ = !open_.empty();
}

void stream_capture_gate::forget_context(CUcontext context) {
  const std::lock_guard lock(mutex_);
  std::erase_if(open_, [&](const auto& capture) { return capture.second == context; });
  is_any_open_ = !open_.empty();
}

bool stream_capture_gate::synchronize(CUcontext context, std::chrono::milliseconds patience,
                                      bool is_current) {
  const auto is_quiet = [&] {
    return std::ranges::none_of(
        open_, [&](const auto& capture) { return capture.second == context || capture.second == nullptr; });
  };
  {
    std::unique_lock lock(mutex_);
    if (!is_quiet() && !changed_.wait_for(lock, patience, is_quiet)) return false;
    ++synchronizing_[context];
  }
  const scope_exit done([&] {
    const std::lock_guard lock(mutex_);
    --synchronizing_[context];
    changed_.notify_all();
  });
  std::optional<context_scope> scope;
  if (!is_current) scope.emplace(context);
  MEDUSA_CUDA(cuCtxSynchronize);
  return true;
}

}  // namespace medusa
