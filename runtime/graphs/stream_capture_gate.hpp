// Keeps Medusa from breaking the program's stream captures. Safe on several threads.
//
// Synchronising a context invalidates its open stream captures, on any thread. So the gate knows which are
// open. It synchronises only when there are none, and holds back new ones until it has finished.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "runtime/driver/driver.hpp"

namespace medusa {

struct stream_capture {
  std::uint64_t id = 0;
  bool is_active = false;  // false once it has been invalidated
};

// Asks the driver whether a stream is being captured. The stream must not be null. Throws if it is invalid.
[[nodiscard]] std::optional<stream_capture> stream_capture_of(CUstream stream);

class stream_capture_gate {
 public:
  // Runs `begin`, the program's call that begins to capture `stream`. The stream must not be null.
  CUresult open(CUstream stream, const std::function<CUresult()>& begin);
  void close(CUstream stream);
  void forget_context(CUcontext context);
  [[nodiscard]] bool is_any_open() const { return is_any_open_; }

  // Waits for all work in the context. Returns false, without waiting for it, if one of the context's stream
  // captures stays open for `patience`. `is_current` says that the context is current already, with a relaxed
  // capture mode.
  [[nodiscard]] bool synchronize(CUcontext context, std::chrono::milliseconds patience = {},
                                 bool is_current = false);

 private:
  using stream_key = std::pair<CUstream, std::thread::id>;
  [[nodiscard]] static stream_key key_of(CUstream stream);

  std::atomic<bool> is_any_open_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<stream_key, CUcontext> open_;
  std::map<CUcontext, int> synchronizing_;
};

}  // namespace medusa
