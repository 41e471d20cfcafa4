#include "support/signals.hpp"

#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

namespace medusa {
namespace {

void discard_pending(int signal) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  const timespec no_wait{};
  while (sigtimedwait(&only, nullptr, &no_wait) < 0 && errno == EINTR) {
  }
}

}  // namespace

// The kernel sends these signals to the thread that writes. So it is enough to block them on this thread,
// and to discard those that the write raised. The program's handlers are never touched.
ssize_t write_without_signal(int descriptor, std::string_view bytes) noexcept {
  sigset_t blocked;
  sigset_t before;
  sigset_t programs_own;
  sigemptyset(&blocked);
  for (const int signal : {SIGPIPE, SIGXFSZ, SIGTTOU}) sigaddset(&blocked, signal);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  // A signal can be pending only if the program has blocked it.
  sigemptyset(&programs_own);
  if (sigismember(&before, SIGPIPE) == 1 || sigismember(&before, SIGXFSZ) == 1) sigpending(&programs_own);

  const ssize_t count = write(descriptor, bytes.data(), bytes.size());
  const int write_errno = errno;
  for (const int signal : {SIGPIPE, SIGXFSZ}) {
    if (count != static_cast<ssize_t>(bytes.size()) && sigismember(&programs_own, signal) == 0)
      discard_pending(signal);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  errno = write_errno;
  return count;
}

}  // namespace medusa
