#include "restore/ranks/watchdog.hpp"

#include "support/thread.hpp"

namespace medusa {

watchdog::watchdog(std::uint64_t seconds, std::function<void()> expire) {
  constexpr std::uint64_t for_ever = 1'000'000'000;
  const std::chrono::seconds patience(seconds == 0 ? for_ever : std::min(seconds, for_ever));
  thread_ = start_thread("medusa-watchdog", [this, patience, expire = std::move(expire)] {
    std::unique_lock lock(mutex_);
    while (changed_.wait_for(lock, patience, [&] { return fed_ || dismissed_; })) {
      if (dismissed_) return;
      fed_ = false;
    }
    expire();
  });
}

watchdog::~watchdog() {
  {
    const std::lock_guard lock(mutex_);
    dismissed_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void watchdog::feed() {
  const std::lock_guard lock(mutex_);
  fed_ = true;
  changed_.notify_all();
}

}  // namespace medusa
