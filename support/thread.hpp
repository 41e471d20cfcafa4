// Medusa's own threads, and its calls on the program's threads.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>

namespace medusa {

// Starts a named thread that takes none of the program's signals and does not keep the process alive. If
// `work` throws, the message is logged and the process carries on. All of the library's threads start here.
[[nodiscard]] std::thread start_thread(const char* name, std::function<void()> work);

// Surrounds Medusa's work on one of the program's threads. It preserves errno, and it defers pthread_cancel,
// which would otherwise unwind the thread from any system call, with Medusa's state half changed.
class caller_state_guard {
 public:
  caller_state_guard() noexcept;
  ~caller_state_guard();
  caller_state_guard(const caller_state_guard&) = delete;
  caller_state_guard& operator=(const caller_state_guard&) = delete;

 private:
  int errno_;
  int cancel_state_ = 0;
};

// Measures the time since it was made.
class stopwatch {
 public:
  [[nodiscard]] std::uint64_t microseconds() const {
    return std::chrono::duration_cast<std::chrono::microseconds>(std::chrono::steady_clock::now() - start_)
        .count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace medusa
