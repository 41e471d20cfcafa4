#include "support/streams.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>

#include "support/signals.hpp"

namespace medusa {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds reader_patience(1000);
constexpr milliseconds unlimited = std::chrono::hours(24 * 365);

constinit std::atomic<bool> is_guest = false;
constinit std::atomic<bool> log_is_stalled = false;
// Descriptor 2 as it was before the program's own code ran. Only note_standard_error writes these.
constinit struct stat first_standard_error{};
constinit bool was_closed = false;

// Returns false, with errno set, if the descriptor stays full. Any other problem is left for write to report.
bool wait_for_room(int descriptor, milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  const int slice = patience == milliseconds::zero() ? 0 : 100;
  do {
    pollfd watched{descriptor, POLLOUT};
    const int ready = poll(&watched, 1, slice);
    if (ready > 0 || (ready < 0 && errno != EINTR)) return true;
  } while (std::chrono::steady_clock::now() < deadline);
  errno = ETIMEDOUT;
  return false;
}

bool write_within(milliseconds patience, int descriptor, std::string_view bytes) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return false;
  // A pipe that poll calls writable takes only this much without blocking.
  const std::size_t most = S_ISREG(status.st_mode) ? bytes.size() : PIPE_BUF;
  while (!bytes.empty()) {
    if (!wait_for_room(descriptor, patience)) return false;
    const ssize_t count = write_without_signal(descriptor, bytes.substr(0, most));
    if (count < 0 && errno != EINTR && errno != EAGAIN) return false;
    if (count > 0) bytes.remove_prefix(count);
  }
  return true;
}

bool is_same_file(const struct stat& one, const struct stat& other) {
  return one.st_dev == other.st_dev && one.st_ino == other.st_ino;
}

// Whether a file that the program itself has put on descriptor 2 is meant as its log. A file that dup2 put
// there is usually open on a second, low descriptor too, and a file that only got the free number is not.
bool looks_like_log(const struct stat& status, int flags) {
  if (S_ISFIFO(status.st_mode) || S_ISCHR(status.st_mode) || (flags & O_APPEND) != 0) return true;
  for (int other = 0; other < 256; ++other) {
    struct stat twin{};
    if (other != STDERR_FILENO && fstat(other, &twin) == 0 && is_same_file(twin, status)) return true;
  }
  return false;
}

}  // namespace

bool write_to_stream(int descriptor, std::string_view bytes) noexcept {
  return write_within(reader_patience, descriptor, bytes);
}

void note_standard_error() noexcept {
  const int earlier_errno = errno;
  was_closed = fstat(STDERR_FILENO, &first_standard_error) != 0;
  errno = earlier_errno;
}

bool is_standard_stream(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return false;
  // A stream that was inherited or made with dup2 is not closed on exec, unless the program asks for that.
  // The files of Python, of the driver and of most libraries are.
  const bool is_inheritable = fcntl(descriptor, F_GETFD) == 0;
  if (descriptor != STDERR_FILENO) return is_inheritable;

  if (was_closed) return false;
  if (is_same_file(status, first_standard_error)) return true;
  return is_inheritable && looks_like_log(status, fcntl(descriptor, F_GETFL));
}

void log_as_guest() noexcept { is_guest = true; }

void write_to_log(std::string_view bytes) {
  if (!is_guest) {
    static_cast<void>(write_within(unlimited, STDERR_FILENO, bytes));
  } else if (is_standard_stream(STDERR_FILENO)) {
    // A reader that has stopped delays the program once, and not for every line.
    const milliseconds patience = log_is_stalled ? milliseconds::zero() : reader_patience;
    log_is_stalled = !write_within(patience, STDERR_FILENO, bytes);
  }
}

}  // namespace medusa
