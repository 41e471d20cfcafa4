#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace medusa {

// A timeout for work that may hang. If `seconds` pass without a call of `feed`, it calls `expire` on a thread
// of its own. A limit of 0 means no limit.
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
