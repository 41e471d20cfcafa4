#include "support/exit.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <mutex>
#include <ranges>
#include <utility>
#include <vector>

#include "support/text.hpp"
#include "support/thread.hpp"

namespace medusa {
namespace {

// Patience is counted in slices, so that a pause of the whole process uses up only one of them.
constexpr long slice_nanoseconds = 200'000'000;
constexpr int slices_for_tasks = 5;

// A flag that one other thread can wait for. It is a futex, because that is safe in a signal handler, and
// because the semaphores of glibc 2.28 can only time a wait by the wall clock, which may be set back.
class waitable_flag {
 public:
  [[nodiscard]] bool is_set() const { return value_ != 0; }

  // Returns false if the flag was set already.
  bool set() {
    if (value_.exchange(1) != 0) return false;
    syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, 1);
    return true;
  }

  void wait_one_slice() const {
    timespec deadline{};
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_nsec += slice_nanoseconds;
    deadline.tv_sec += deadline.tv_nsec / 1'000'000'000;
    deadline.tv_nsec %= 1'000'000'000;
    while (syscall(SYS_futex, &value_, FUTEX_WAIT_BITSET_PRIVATE, 0, &deadline, nullptr,
                   FUTEX_BITSET_MATCH_ANY) != 0 &&
           errno == EINTR) {
    }
  }

 private:
  std::atomic<int> value_ = 0;
};

// The exit handler touches only the atomics and the flags, which are safe in a signal handler.
struct exit_state {
  std::atomic<pid_t> process = 0;  // that registered the tasks
  std::atomic<bool> has_thread = false;
  waitable_flag requested;
  waitable_flag finished;

  std::mutex mutex;
  std::vector<std::function<void()>> tasks;
  unsigned own_threads = 0;
};

// Never destroyed, since threads use it while the process exits.
exit_state& state() {
  static exit_state& only = *new exit_state();
  return only;
}

constinit thread_local bool is_exit_thread = false;

void run_tasks() {
  std::unique_lock lock(state().mutex);
  const std::vector<std::function<void()>> tasks = std::exchange(state().tasks, {});
  lock.unlock();
  for (const std::function<void()>& task : std::views::reverse(tasks)) {
    try {
      task();
    } catch (const std::exception& failure) {
      log_line(failure.what());
    }
  }
}

void on_exit_of_process() {
  exit_state& shared = state();
  if (shared.process != getpid() || !shared.requested.set()) return;
  if (is_exit_thread || !shared.has_thread) return run_tasks();
  const caller_state_guard guard;
  for (int slice = 0; slice < slices_for_tasks && !shared.finished.is_set(); ++slice)
    shared.finished.wait_one_slice();
}

// This opens no file, which would take a descriptor that the program may expect to get.
bool only_own_threads_remain() {
  // The link disappears when the main thread ends.
  char first = 0;
  if (readlink("/proc/self/exe", &first, 1) >= 0 || errno != ENOENT) return false;
  // The folder has two links, one for the ended main thread, and one for each other thread. While the mutex
  // is held, every thread that is counted as Medusa's exists, so none can stand in for one of the program's.
  const std::lock_guard lock(state().mutex);
  struct stat threads{};
  return stat("/proc/self/task", &threads) == 0 && threads.st_nlink == 3 + state().own_threads;
}

void watch_for_exit(const sigset_t& programs_mask) {
  is_exit_thread = true;
  while (!state().requested.is_set()) {
    if (only_own_threads_remain()) {
      pthread_sigmask(SIG_SETMASK, &programs_mask, nullptr);
      std::exit(0);  // as the C library does when the last thread ends
    }
    state().requested.wait_one_slice();
  }
  run_tasks();
  state().finished.set();
}

void start_exit_thread(const sigset_t& programs_mask) {
  if (state().has_thread.exchange(true)) return;
  try {
    start_thread("medusa-exit", [programs_mask] { watch_for_exit(programs_mask); }).detach();
  } catch (const std::exception&) {
    state().has_thread = false;  // the exiting thread then runs the tasks itself
  }
}

}  // namespace

void run_at_exit(std::function<void()> task) {
  {
    const std::lock_guard lock(state().mutex);
    state().tasks.push_back(std::move(task));
  }
  state().process = getpid();
  std::atexit(on_exit_of_process);
  sigset_t mask;
  pthread_sigmask(SIG_SETMASK, nullptr, &mask);
  start_exit_thread(mask);
}

own_thread::own_thread(const sigset_t& programs_mask) {
  {
    const std::lock_guard lock(state().mutex);
    ++state().own_threads;
  }
  start_exit_thread(programs_mask);
}

own_thread::~own_thread() {
  const std::lock_guard lock(state().mutex);
  --state().own_threads;
}

}  // namespace medusa
