// Lets a process end as it would without Medusa.
//
// One thread, "medusa-exit", does two jobs for this:
//
// - It runs Medusa's exit tasks. A signal handler may call exit() while the interrupted code holds a lock of
//   Medusa's, of the driver's or of malloc's, and a task that needs that lock would never return. So the
//   exiting thread takes no lock itself. It wakes this thread, and waits for it for a limited time.
// - It ends the process when the program's last thread has ended. A process whose main thread has called
//   pthread_exit lives as long as any thread does, and Medusa's threads must not count for that.
#pragma once

#include <csignal>
#include <functional>

namespace medusa {

// Has `task` run when this process calls exit(), and not in a forked child. Tasks run last to first, before
// the exit handlers that were registered earlier, such as the driver's. Together they get about a second.
void run_at_exit(std::function<void()> task);

// Marks the current thread as one of Medusa's while this object lives. start_thread makes one for each.
class own_thread {
 public:
  // `programs_mask` is the signal mask of the thread that started this one.
  explicit own_thread(const sigset_t& programs_mask);
  ~own_thread();
  own_thread(const own_thread&) = delete;
  own_thread& operator=(const own_thread&) = delete;
};

}  // namespace medusa
