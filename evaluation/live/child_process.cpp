#include "evaluation/live/child_process.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

// How long a process has between SIGTERM and SIGKILL: usually, and after an error or Ctrl-C.
constexpr double seconds_to_obey = 10;
constexpr double seconds_to_obey_in_haste = 3;

pid_t spawn_shell(std::string command, const descriptor& input, const file& log) {
  posix_spawn_file_actions_t files;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&files);
  posix_spawnattr_init(&attributes);
  const scope_exit release([&] {
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
  });
  posix_spawn_file_actions_adddup2(&files, input.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, log.number(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, log.number(), STDERR_FILENO);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
  std::string shell = "/bin/sh";
  std::string flag = "-c";
  const std::array<char*, 4> words{shell.data(), flag.data(), command.data(), nullptr};
  pid_t id = 0;
  if (const int problem = posix_spawn(&id, shell.c_str(), &files, &attributes, words.data(), environ)) {
    fail("cannot start {}: {}", shell, std::strerror(problem));
  }
  return id;
}

}  // namespace

std::string shell_word(const std::string& text) {
  std::string word = "'";
  for (const char each : text) word += each == '\'' ? std::string_view("'\\''") : std::string_view(&each, 1);
  return word + '\'';
}

child_process::child_process(live_harness& harness, const std::string& command)
    : harness_(harness), log_(harness.new_path(".log")) {
  // A socket, unlike a pipe, can be written to without the risk of SIGPIPE.
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail_with_errno("socketpair");
  input_ = descriptor(ends[0]);
  id_ = spawn_shell(command, descriptor(ends[1]), file(log_, O_WRONLY | O_CREAT | O_APPEND));
}

// SIGTERM comes first, since a command such as `docker run` must pass it on to the real server.
child_process::~child_process() {
  const double began = harness_.now();
  while (!stop() && harness_.now() - began < seconds_to_obey_in_haste) usleep(2000);
  if (!is_gone()) {
    kill(-id_, SIGKILL);
    while (waitpid(-id_, nullptr, 0) > 0) {
    }
  }
  unlink(log_.c_str());
}

void child_process::send_line() const { send(input_.get(), "\n", 1, MSG_NOSIGNAL); }

bool child_process::is_gone() {
  int raw = 0;
  pid_t ended = 0;
  while (!gone_ && (ended = waitpid(-id_, &raw, WNOHANG)) != 0) {
    if (ended == id_) status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
    gone_ = ended < 0;
  }
  return gone_;
}

bool child_process::stop() {
  if (is_gone()) return true;
  if (!asked_to_stop_) {
    asked_to_stop_ = harness_.now();
    kill(-id_, SIGTERM);
  } else if (harness_.now() - *asked_to_stop_ > seconds_to_obey) {
    kill(-id_, SIGKILL);
  }
  return false;
}

std::optional<int> child_process::status() {
  static_cast<void>(is_gone());
  return status_;
}

std::string child_process::output() const { return read_whole_file(log_); }

std::string child_process::end_of_output() const {
  constexpr std::size_t most = 400;
  std::string text = output();
  text.erase(text.find_last_not_of(" \r\n") + 1);
  if (text.size() > most) text = "..." + text.substr(text.size() - most);
  std::ranges::replace(text, '\n', '|');
  return text.empty() ? "it printed nothing" : "it printed: " + printable(text);
}

finished_command run_command(live_harness& harness, const std::string& command, const std::string& what,
                             double timeout) {
  const double began = harness.now();
  child_process running(harness, command);
  while (!running.status()) {
    if (harness.now() - began > timeout)
      fail("{} took over {:g} s (--timeout); {}", what, timeout, running.end_of_output());
    harness.show_progress([&] { return fmt::format("{:.0f} s so far", harness.now() - began); });
    harness.wait();
  }
  if (*running.status() != 0)
    fail("{} ended with status {}; {}", what, *running.status(), running.end_of_output());
  return {running.output(), harness.now() - began};
}

}  // namespace medusa::eval
