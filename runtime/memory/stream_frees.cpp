#include "runtime/memory/stream_frees.hpp"

#include "support/scope_exit.hpp"

namespace medusa {

void stream_free_queue::add(std::uint64_t address, CUstream stream) {
  collect();
  CUcontext context = nullptr;
  MEDUSA_CUDA(cuStreamGetCtx, stream, &context);
  const context_scope scope(context);
  const CUresult state = MEDUSA_TRY(cuStreamQuery, stream);
  if (state == CUDA_SUCCESS) return memory_.discard(address);
  if (state != CUDA_ERROR_NOT_READY) throw driver_error("cuStreamQuery", state);

  CUevent event = nullptr;
  MEDUSA_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  scope_exit destroy([&] { MEDUSA_CLEAN(cuEventDestroy, event); });
  MEDUSA_CUDA(cuEventRecord, event, stream);
  const std::thread::id thread =
      stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id();
  const std::lock_guard lock(mutex_);
  memory_.retire(address);
  by_stream_[{context, stream, thread}].push_back({event, address});
  has_any_ = true;
  destroy.dismiss();
}

void stream_free_queue::collect() {
  if (!has_any_) return;
  const std::lock_guard lock(mutex_);
  for (auto& [key, waiting] : by_stream_) {
    CUcontext context = std::get<CUcontext>(key);
    if (ending_.contains(context)) continue;
    try {
      const context_scope scope(context);
      for (; !waiting.empty(); waiting.pop_front()) {
        const auto [event, address] = waiting.front();
        if (MEDUSA_TRY(cuEventQuery, event) != CUDA_SUCCESS) break;
        MEDUSA_CLEAN(cuEventDestroy, event);
        memory_.release_retired(address);
        waited_for_.erase(address);
      }
    } catch (const driver_error&) {  // NOLINT(bugprone-empty-catch): the memory waits for the next call
    }
  }
  std::erase_if(by_stream_, [](const auto& stream) { return stream.second.empty(); });
  has_any_ = !by_stream_.empty();
}

void stream_free_queue::wait_for(std::uint64_t address) {
  if (const std::lock_guard lock(mutex_); !memory_.is_retired(address) || !waited_for_.insert(address).second)
    return;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (memory_.is_retired(address) && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    collect();
  }
}

bool stream_free_queue::end_context(CUcontext context, const std::function<bool()>& end) {
  std::unique_lock lock(mutex_);
  const scope_exit resume([&, marked = ending_.insert(context)] {
    if (!lock) lock.lock();
    ending_.erase(marked);
  });
  lock.unlock();
  if (!end()) return false;
  lock.lock();
  std::erase_if(by_stream_, [&](const auto& stream) {
    if (std::get<CUcontext>(stream.first) != context) return false;
    for (const pending_free& one : stream.second) {
      memory_.release_retired(one.address);
      waited_for_.erase(one.address);
    }
    return true;
  });
  return true;
}

}  // namespace medusa
