// Spreads a grid's blocks over the calling thread and a pool.
#include <fmt/core.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <cfenv>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "emulator/ptx/machine.hpp"

namespace medusa::emulator::ptx {
namespace {

using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;

constexpr auto time_before_sharing = 50us;      // a grid that is done by then never wakes the pool
constexpr auto time_before_next_block = 100ms;  // for a wait that does not look like spinning
constexpr auto never = clock::time_point::max();
constexpr unsigned yields_before_sleep = 16;
constexpr unsigned waits_before_next_block = 48;
constexpr std::size_t most_resident_blocks = 1024;
constexpr u64 blocks_per_wave = 256;

// A kernel rounds to nearest and keeps subnormals, whatever the program has set for its thread.
class default_arithmetic {
 public:
  default_arithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  default_arithmetic(const default_arithmetic&) = delete;
  default_arithmetic& operator=(const default_arithmetic&) = delete;
  ~default_arithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

void back_off(unsigned waits) {
  if (waits <= yields_before_sleep) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min(waits, 100U) * 3us);
  }
}

class grid {
 public:
  grid(const program& kernel, const launch& work)
      : kernel_(kernel), work_(work), blocks_(u64{work.grid[0]} * work.grid[1] * work.grid[2]) {
    if (!is_shuffled(kernel, work)) return;
    wave_order_.resize(blocks_per_wave);
    last_wave_order_.resize(blocks_ % blocks_per_wave);
    shuffle(wave_order_, work.order_seed.value_or(0) - 1);
    shuffle(last_wave_order_, work.order_seed.value_or(0) - 2);
  }

  [[nodiscard]] bool has_blocks() const { return next_ < blocks_ && !failed_; }

  // Takes blocks until none is left, and calls `between_slices` as it goes.
  template <class Callback>
  void work(Callback between_slices) noexcept {
    const default_arithmetic arithmetic;
    try {
      run_blocks(between_slices);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

  unsigned helpers = 0;  // guarded by the pool's mutex

 private:
  // Blocks are shuffled only within a wave, as on a GPU. One that waits for an earlier block then
  // needs no more than a wave of them to be resident.
  [[nodiscard]] u64 block_for(u64 turn) const {
    if (wave_order_.empty()) return turn;
    const u64 first = turn - turn % blocks_per_wave;
    return first + (blocks_ - first < blocks_per_wave ? last_wave_order_ : wave_order_)[turn - first];
  }

  bool start_next(block& slot) {
    const u64 turn = next_++;
    if (turn < blocks_) slot.start(block_for(turn));
    return turn < blocks_;
  }

  void admit(std::vector<std::unique_ptr<block>>& resident) {
    if (!has_blocks() || resident.size() == most_resident_blocks) return;
    auto added = std::make_unique<block>(kernel_, work_);
    if (start_next(*added)) resident.push_back(std::move(added));
  }

  // A thread holds one block at a time, unless its blocks keep spinning or take long. They may be
  // waiting for one that has not started, which a GPU would have running beside them.
  template <class Callback>
  void run_blocks(Callback between_slices) {
    std::vector<std::unique_ptr<block>> resident;
    admit(resident);
    unsigned waits = 0;
    unsigned spins = 0;
    auto next_admission = never;
    while (!resident.empty() && !failed_) {
      if (work_.cancel != nullptr && *work_.cancel) {
        throw fault(fault_kind::cancelled, fmt::format("kernel {} was cancelled", kernel_.name));
      }
      bool spinning = true;
      bool changed = false;
      bool finished = false;
      for (std::unique_ptr<block>& slot : resident) {
        const block::progress made = slot->run_slice();
        spinning &= made == block::progress::spinning;
        changed |= std::exchange(slot->saw_change, false);
        if (made != block::progress::finished) continue;
        finished = true;
        if (!start_next(*slot)) slot.reset();
      }
      std::erase(resident, nullptr);
      between_slices();
      if (changed) waits = 0;
      if (finished) {
        spins = 0;
        next_admission = never;
      } else if (spinning) {
        if (++spins > waits_before_next_block) admit(resident);
        back_off(++waits);
      } else if (next_admission == never) {
        next_admission = clock::now() + time_before_next_block;
      } else if (clock::now() > next_admission) {
        admit(resident);
        next_admission = never;
      }
    }
  }

  const program& kernel_;
  const launch& work_;
  const u64 blocks_;
  std::vector<u8> wave_order_;  // empty unless the blocks are shuffled
  std::vector<u8> last_wave_order_;
  std::atomic<u64> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

unsigned thread_count() {
  const char* const setting = std::getenv("MEDUSA_EMULATOR_THREADS");
  if (setting == nullptr || *setting == '\0') {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  }
  const std::string_view text = setting;
  unsigned count = 0;
  const auto [end, error] = std::from_chars(setting, setting + text.size(), count);
  if (error != std::errc{} || *end != '\0' || count < 1 || count > 1024) {
    throw std::invalid_argument(
        fmt::format("MEDUSA_EMULATOR_THREADS is \"{}\", not a number from 1 to 1024", text));
  }
  return count;
}

// Threads that help with any grid on offer. A grid never depends on them, because its caller
// works on it too. The pool is never destroyed, and the child of a fork makes its own.
class pool {
 public:
  static pool& instance() {
    static const int registered = pthread_atfork(nullptr, nullptr, [] { current_ = nullptr; });
    static_cast<void>(registered);
    if (pool* const existing = current_) return *existing;
    auto made = std::make_unique<pool>();
    pool* winner = nullptr;
    return current_.compare_exchange_strong(winner, made.get()) ? *made.release() : *winner;
  }

  void offer(grid& job) {
    const std::scoped_lock lock(mutex_);
    start_threads();
    offers_.push_back(&job);
    offered_.notify_all();
  }

  void withdraw(grid& job) {
    std::unique_lock lock(mutex_);
    std::erase(offers_, &job);
    left_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  // They take no signals: those belong to the program's own threads.
  void start_threads() {
    if (unstarted_ == 0) return;
    sigset_t all;
    sigset_t saved;
    sigfillset(&all);
    for (const int own_fault : {SIGSEGV, SIGBUS}) sigdelset(&all, own_fault);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    for (; unstarted_ > 0; --unstarted_) {
      pthread_t thread{};
      const auto entry = [](void* self) -> void* { static_cast<pool*>(self)->help(); };
      if (pthread_create(&thread, nullptr, entry, this) == 0) pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  }

  [[noreturn]] void help() {
    pthread_setname_np(pthread_self(), "medusa-ptx");
    std::unique_lock lock(mutex_);
    while (true) {
      const auto found = std::ranges::find_if(offers_, &grid::has_blocks);
      if (found == offers_.end()) {
        offered_.wait(lock);
        continue;
      }
      grid& job = **found;
      ++job.helpers;
      lock.unlock();
      job.work([] {});
      lock.lock();
      if (--job.helpers == 0) left_.notify_all();
    }
  }

  static inline std::atomic<pool*> current_ = nullptr;
  std::mutex mutex_;
  std::condition_variable offered_;
  std::condition_variable left_;
  std::vector<grid*> offers_;
  unsigned unstarted_ = thread_count() - 1;
};

void check_shape(const program& kernel, const launch& work) {
  u64 threads = 1;
  for (std::size_t axis = 0; axis < 3; ++axis) {
    threads *= std::min(work.block[axis], 1025U);
    if (work.grid[axis] == 0 || work.cluster[axis] == 0) threads = 0;
  }
  if (threads == 0 || threads > 1024) {
    throw std::invalid_argument(
        fmt::format("kernel {} has an empty launch, or blocks above 1024 threads", kernel.name));
  }
}

}  // namespace

void run_grid(const program& kernel, const launch& work) {
  check_shape(kernel, work);
  pool& helpers = pool::instance();
  grid job(kernel, work);
  bool offered = false;
  const auto started = clock::now();
  job.work([&] {
    if (offered || !job.has_blocks() || clock::now() - started < time_before_sharing) return;
    helpers.offer(job);
    offered = true;
  });
  if (offered) helpers.withdraw(job);
  job.rethrow();
}

}  // namespace medusa::emulator::ptx
