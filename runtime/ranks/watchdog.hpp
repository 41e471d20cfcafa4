#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>

namespace medusa {

// A timeout for work that may hang. Its thread starts at the first use and never ends, so the watchdog must
// never be destroyed.
class watchdog {
 public:
  // Calls `expire` on the watchdog's thread, unless `arm` or `disarm` is called within `seconds`. Those calls
  // wait while `expire` runs. A limit of 0 means no limit, and so does a failure to start the thread.
  void arm(std::uint64_t seconds, std::function<void()> expire);
  void disarm();

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::chrono::steady_clock::time_point> deadline_;
  std::function<void()> expire_;
  bool has_thread_ = false;
};

}  // namespace medusa
