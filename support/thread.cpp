#include "support/thread.hpp"

#include <fmt/core.h>
#include <pthread.h>

#include <cerrno>
#include <csignal>

#include "support/exit.hpp"
#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa {

// A new thread inherits its creator's signal mask, so the creator blocks signals for a moment.
std::thread start_thread(const char* name, std::function<void()> work) {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  // A fault that is blocked kills the process at once, without the program's crash handler.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  const scope_exit unblock([&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  return std::thread([name, before, work = std::move(work)] {
    pthread_setname_np(pthread_self(), name);
    try {
      const own_thread marked(before);
      work();
    } catch (const std::exception& failure) {
      log_line(fmt::format("thread {} has failed: {}", name, failure.what()));
    }
  });
}

caller_state_guard::caller_state_guard() noexcept : errno_(errno) {
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state_);
}

caller_state_guard::~caller_state_guard() {
  int disabled = 0;
  pthread_setcancelstate(cancel_state_, &disabled);
  errno = errno_;
}

}  // namespace medusa
