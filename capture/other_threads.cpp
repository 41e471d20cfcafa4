#include "capture/other_threads.hpp"

#include <algorithm>
#include <filesystem>

#include "support/thread_id.hpp"

namespace medusa {

void other_threads::begin_stage() {
  std::set<pid_t> threads;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task", ignored))
    threads.insert(std::stoi(entry.path().filename()));
  const std::lock_guard lock(mutex_);
  stage_thread_ = this_thread_id();
  is_stage_open_ = true;
  // A /proc of another PID namespace lists other thread ids. Every thread that has had a context then counts.
  bystanders_ = threads.contains(stage_thread_) ? std::move(threads) : with_context_;
  bystanders_.erase(stage_thread_);
}

void other_threads::end_stage() {
  const std::lock_guard lock(mutex_);
  is_stage_open_ = false;
}

void other_threads::note_context() {
  const std::lock_guard lock(mutex_);
  with_context_.insert(this_thread_id());
}

void other_threads::note_write(range written) {
  const pid_t own = this_thread_id();
  const std::lock_guard lock(mutex_);
  if (is_stage_open_ ? bystanders_.contains(own) : stage_thread_ != 0 && own != stage_thread_)
    written_.add(written);
}

range_set other_threads::written_by_bystanders() const {
  const std::lock_guard lock(mutex_);
  return written_;
}

bool other_threads::may_launch_kernels() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(with_context_, [&](pid_t thread) { return bystanders_.contains(thread); });
}

}  // namespace medusa
