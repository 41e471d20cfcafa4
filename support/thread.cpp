#include "support/thread.hpp"

#include <pthread.h>

#include <csignal>

#include "support/scope_exit.hpp"

namespace medusa {

std::thread start_thread(const char* name, std::function<void()> work) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const scope_exit unblock([&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  return std::thread([name, work = std::move(work)] {
    pthread_setname_np(pthread_self(), name);
    work();
  });
}

}  // namespace medusa
