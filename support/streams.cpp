#include "support/streams.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstdlib>

#include "support/digest.hpp"
#include "support/error.hpp"
#include "support/file.hpp"
#include "support/settings.hpp"
#include "support/signals.hpp"

namespace medusa {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds reader_patience(1000);
constexpr milliseconds unlimited = std::chrono::hours(24 * 365);
constexpr std::string_view closed = "closed";

constinit std::atomic<bool> is_guest = false;
constinit std::atomic<bool> log_is_stalled = false;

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

std::string identity_of(const struct stat& status) {
  return fmt::format("{}:{}", status.st_dev, status.st_ino);
}

// Whether a file that the program itself has put on descriptor 2 is meant as its log. A file that dup2 put
// there is usually open on a second, low descriptor too, and a file that only got the free number is not.
bool looks_like_log(const struct stat& status, int flags) {
  if (S_ISFIFO(status.st_mode) || S_ISCHR(status.st_mode) || (flags & O_APPEND) != 0) return true;
  for (int other = 0; other < 256; ++other) {
    struct stat twin{};
    if (other != STDERR_FILENO && fstat(other, &twin) == 0 && twin.st_dev == status.st_dev &&
        twin.st_ino == status.st_ino)
      return true;
  }
  return false;
}

// Removes the first word and the space after it from `text`, and returns the word.
std::string_view take_word(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find(' '));
  text.remove_prefix(std::min(word.size() + 1, text.size()));
  return word;
}

// Whether this process is the one that the command started, or a fork of it. The name alone does not tell,
// since a launcher and its workers may all be called python3.
bool is_noted_program(std::string_view noted) {
  const std::string_view process = take_word(noted);
  const std::string_view arguments = take_word(noted);
  if (noted != program_invocation_name) return false;
  try {
    return process == std::to_string(getpid()) ||
           arguments == digest_of(read_whole_file("/proc/thread-self/cmdline")).hex();
  } catch (const error&) {
    return true;
  }
}

}  // namespace

bool write_to_stream(int descriptor, std::string_view bytes) noexcept {
  return write_within(reader_patience, descriptor, bytes);
}

// The variable holds "closed", or else the file's identity, the process id, a digest of the arguments and the
// program's name, with spaces between them.
void note_standard_error(const std::vector<std::string>& command) {
  std::string arguments;
  for (const std::string& word : command) arguments += word + '\0';
  struct stat status{};
  std::string value(closed);
  if (fstat(STDERR_FILENO, &status) == 0)
    value = fmt::format("{} {} {} {}", identity_of(status), getpid(), digest_of(arguments).hex(),
                        command.front());
  setenv(settings::standard_error, value.c_str(), 1);
}

bool is_standard_stream(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return false;
  // A stream that was inherited or made with dup2 is not closed on exec, unless the program asks for that.
  // The files of Python, of the driver and of most libraries are.
  const bool is_inheritable = fcntl(descriptor, F_GETFD) == 0;
  if (descriptor != STDERR_FILENO) return is_inheritable;

  const std::string variable = settings::text(settings::standard_error);
  std::string_view noted = variable;
  const std::string_view identity = take_word(noted);
  if (identity == identity_of(status)) return true;
  if (identity == closed || !is_inheritable) return false;
  // A program that the noted one has started may have been given any standard error, so it is trusted.
  return !is_noted_program(noted) || looks_like_log(status, fcntl(descriptor, F_GETFL));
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
