#include "support/exit.hpp"

#include <pthread.h>
#include <semaphore.h>
#include <sys/stat.h>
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

// The exit handler touches only the atomics and the semaphores, which are safe in a signal handler.
struct exit_state {
  exit_state() {
    sem_init(&requested, 0, 0);
    sem_init(&finished, 0, 0);
  }

  std::atomic<pid_t> process = 0;  // that registered the tasks
  std::atomic<bool> has_thread = false;
  std::atomic<bool> is_requested = false;
  std::atomic<bool> is_finished = false;
  sem_t requested{};
  sem_t finished{};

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

void wait_one_slice(sem_t& semaphore) {
  timespec deadline{};
  clock_gettime(CLOCK_MONOTONIC, &deadline);
  deadline.tv_nsec += slice_nanoseconds;
  deadline.tv_sec += deadline.tv_nsec / 1'000'000'000;
  deadline.tv_nsec %= 1'000'000'000;
  while (sem_clockwait(&semaphore, CLOCK_MONOTONIC, &deadline) != 0 && errno == EINTR) {
  }
}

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
  if (shared.process != getpid() || shared.is_requested.exchange(true)) return;
  if (is_exit_thread || !shared.has_thread) return run_tasks();
  const caller_state_guard guard;
  sem_post(&shared.requested);
  for (int slice = 0; slice < slices_for_tasks && !shared.is_finished; ++slice)
    wait_one_slice(shared.finished);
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
  while (!state().is_requested) {
    if (only_own_threads_remain()) {
      pthread_sigmask(SIG_SETMASK, &programs_mask, nullptr);
      std::exit(0);  // as the C library does when the last thread ends
    }
    wait_one_slice(state().requested);
  }
  run_tasks();
  state().is_finished = true;
  sem_post(&state().finished);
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
