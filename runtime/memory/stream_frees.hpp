// cuMemFreeAsync for Medusa's memory. Safe on several threads.
//
// The call must not wait, because the work ahead of it in the stream may be waiting for the calling thread.
// So it records an event in the stream, and the memory stays mapped until that event has happened. Nothing
// wakes Medusa then: `collect` releases the memory at the next call that could tell the difference.
#pragma once

#include <deque>

#include "runtime/memory/memory.hpp"

namespace medusa {

class stream_free_queue {
 public:
  explicit stream_free_queue(memory_manager& memory) : memory_(memory) {}

  // Frees the allocation at this address once the stream has done its work so far. The stream must not be
  // null, or being captured. Throws the driver's error, and then frees nothing.
  void add(std::uint64_t address, CUstream stream);
  // Releases the memory that its streams have finished with. It costs nothing if none is waiting.
  void collect();
  // Collects only if this address is in memory that is waiting. Releasing may wait for the GPU, which a copy
  // of other memory must not do.
  void collect_at(std::uint64_t address) {
    if (has_any_ && memory_.extents().find(address) && !memory_.find(address)) collect();
  }
  // Waits until the memory at this address has been released, but for a second at most, and only once.
  void wait_for(std::uint64_t address);

  // Runs `end`, which may destroy this context and its events, and which returns whether it did.
  bool end_context(CUcontext context, const std::function<bool()>& end);

 private:
  struct pending_free {
    CUevent event = nullptr;
    std::uint64_t address = 0;
  };
  // Each thread has its own per-thread stream, under one handle.
  using stream_key = std::tuple<CUcontext, CUstream, std::thread::id>;

  memory_manager& memory_;
  std::atomic<bool> has_any_ = false;
  std::mutex mutex_;
  std::map<stream_key, std::deque<pending_free>> by_stream_;  // oldest first
  std::multiset<CUcontext> ending_;
  std::set<std::uint64_t> waited_for_;
};

}  // namespace medusa
