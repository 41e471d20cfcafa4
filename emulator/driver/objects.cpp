#include "emulator/driver/objects.hpp"

#include <csignal>
#include <unordered_map>

#include "emulator/driver/settings.hpp"

namespace medusa::emulator {
namespace {

pthread_mutex_t driver_mutex = PTHREAD_MUTEX_INITIALIZER;
thread_local bool is_driver_thread = false;

struct handle_table {
  std::unordered_map<std::uint64_t, std::shared_ptr<object>> objects;
  // NVIDIA's handles are heap addresses, so these look like some.
  std::uint64_t next = 0x560000000000 + (random_number() & 0xfffffffff0);
};

void* run_driver_thread(void* argument) {
  const std::unique_ptr<std::function<void()>> body(static_cast<std::function<void()>*>(argument));
  is_driver_thread = true;
  pthread_setname_np(pthread_self(), "medusa-stream");
  (*body)();
  return nullptr;
}

void end_thread(void* argument) {
  const std::unique_ptr<thread_state> state(static_cast<thread_state*>(argument));
  if (state->own_streams.empty()) return;
  const driver_lock lock;
  for (CUstream stream : state->own_streams) retire(reinterpret_cast<std::uint64_t>(stream));
}

}  // namespace

driver_lock::driver_lock() { pthread_mutex_lock(&driver_mutex); }
driver_lock::~driver_lock() { pthread_mutex_unlock(&driver_mutex); }
driver_unlock::driver_unlock() { pthread_mutex_unlock(&driver_mutex); }
driver_unlock::~driver_unlock() { pthread_mutex_lock(&driver_mutex); }

void condition::wait() { pthread_cond_wait(&variable_, &driver_mutex); }
void condition::notify() { pthread_cond_broadcast(&variable_); }

void start_driver_thread(std::function<void()> body) {
  auto* argument = new std::function<void()>(std::move(body));
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  pthread_t thread;
  const int error = pthread_create(&thread, nullptr, run_driver_thread, argument);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error != 0) {
    delete argument;
    fail_aloud(CUDA_ERROR_OPERATING_SYSTEM, "cannot start a thread");
  }
  pthread_detach(thread);
}

bool on_driver_thread() { return is_driver_thread; }

void publish(const std::shared_ptr<object>& created) {
  auto& table = immortal<handle_table>();
  if (created->id == 0) created->id = table.next += 16;
  table.objects.emplace(created->id, created);
}

void retire(std::uint64_t id) {
  if (auto entry = immortal<handle_table>().objects.extract(id)) entry.mapped()->on_retire();
}

std::shared_ptr<object> lookup(std::uint64_t id, object_kind kind) {
  const auto& objects = immortal<handle_table>().objects;
  const auto found = objects.find(id);
  return found != objects.end() && found->second->kind == kind ? found->second : nullptr;
}

std::vector<std::shared_ptr<object>> objects_where(const std::function<bool(object&)>& wanted) {
  std::vector<std::shared_ptr<object>> result;
  for (const auto& [id, candidate] : immortal<handle_table>().objects) {
    if (wanted(*candidate)) result.push_back(candidate);
  }
  return result;
}

// Not a thread_local object, which would be gone when exit handlers call the driver.
thread_state& this_thread() {
  static const pthread_key_t key = [] {
    pthread_key_t created{};
    require(pthread_key_create(&created, end_thread) == 0, "no thread key", CUDA_ERROR_OPERATING_SYSTEM);
    return created;
  }();
  auto* state = static_cast<thread_state*>(pthread_getspecific(key));
  if (state == nullptr) {
    static std::uint64_t threads = 0;
    state = new thread_state{.id = ++threads};
    pthread_setspecific(key, state);
  }
  return *state;
}

}  // namespace medusa::emulator
