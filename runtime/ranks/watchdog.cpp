#include "runtime/ranks/watchdog.hpp"

#include <utility>

#include "support/thread.hpp"

namespace medusa {

void watchdog::arm(std::uint64_t seconds, std::function<void()> expire) {
  constexpr std::uint64_t longest = 1'000'000'000;
  if (seconds == 0) return disarm();
  const std::lock_guard lock(mutex_);
  deadline_ = std::chrono::steady_clock::now() + std::chrono::seconds(std::min(seconds, longest));
  expire_ = std::move(expire);
  changed_.notify_one();
  if (has_thread_) return;
  try {
    start_thread("medusa-watchdog", [this] { run(); }).detach();
    has_thread_ = true;
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the work goes on without a limit
  }
}

void watchdog::disarm() {
  const std::lock_guard lock(mutex_);
  deadline_.reset();
}

void watchdog::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return deadline_.has_value(); });
    const auto deadline = *deadline_;
    if (changed_.wait_until(lock, deadline, [&] { return deadline_ != deadline; })) continue;
    deadline_.reset();
    expire_();
  }
}

}  // namespace medusa
