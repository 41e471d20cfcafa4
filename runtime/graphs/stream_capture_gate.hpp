// Synchronising a context invalidates its stream captures, on any thread. So Medusa knows which
// captures are open, and synchronises only when there are none.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "runtime/driver/driver.hpp"

namespace medusa {

class stream_capture_gate {
 public:
  // `begin` begins a capture on `stream`, which is not null.
  CUresult open(CUstream stream, const std::function<CUresult()>& begin);
  void close(CUstream stream);
  void forget_context(CUcontext context);

  // False, with nothing done, if one of the context's captures stays open for `patience`.
  // `is_in_scope` says that the context is current already, with a relaxed capture mode.
  [[nodiscard]] bool synchronize(CUcontext context, std::chrono::milliseconds patience = {},
                                 bool is_in_scope = false);

 private:
  using stream_key = std::pair<CUstream, std::thread::id>;
  [[nodiscard]] static stream_key key_of(CUstream stream);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<stream_key, CUcontext> open_;
  std::map<CUcontext, int> synchronizing_;
};

}  // namespace medusa
