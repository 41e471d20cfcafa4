#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace medusa {

// Calls `expire`, on a thread of its own, if it goes unfed for `seconds`. With 0 it never does.
class watchdog {
 public:
  watchdog(std::uint64_t seconds, std::function<void()> expire);
  ~watchdog();
  watchdog(const watchdog&) = delete;
  watchdog& operator=(const watchdog&) = delete;

  void feed();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool fed_ = false;
  bool dismissed_ = false;
  std::thread thread_;
};

}  // namespace medusa
