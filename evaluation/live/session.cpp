#include "evaluation/live/session.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <spawn.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <cstring>

#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

constexpr double seconds_between_progress = 5;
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

session::session(std::string scratch, std::function<bool()> stop_asked)
    : scratch_(std::move(scratch)),
      stop_asked_(std::move(stop_asked)),
      events_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!events_) fail_with_errno("epoll_create1");
  // An engine's own children then come to this process when their parent ends, so it can see them go.
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) fail_with_errno("prctl(PR_SET_CHILD_SUBREAPER)");
  // Each request in flight is a socket.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = std::max(files.rlim_cur, std::min<rlim_t>(files.rlim_max, 65536));
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

double session::now() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began_).count();
}

void session::wait(double seconds) {
  std::array<epoll_event, 256> news;
  const auto milliseconds = static_cast<int>(std::ceil(std::clamp(seconds, 0.0, 0.05) * 1000));
  epoll_wait(events_.get(), news.data(), news.size(), milliseconds);
  if (stop_asked_()) throw interruption();
}

void session::watch(const descriptor& socket) const {
  epoll_event wanted{.events = EPOLLIN | EPOLLOUT | EPOLLET};
  if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, socket.get(), &wanted) != 0) fail_with_errno("epoll_ctl");
}

void session::announce(const std::string& title) {
  title_ = title;
  last_progress_ = now();
  log_line(title);
}

void session::show_progress(const std::function<std::string()>& line) {
  if (now() - last_progress_ < seconds_between_progress) return;
  last_progress_ = now();
  log_line(fmt::format("{}: {}", title_, line()));
}

std::string session::new_path(const std::string& ending) {
  return fmt::format("{}/{}{}", scratch_, ++paths_, ending);
}

int session::new_port() {
  constexpr std::size_t remembered = 4096;
  if (ports_.size() > remembered) ports_.clear();
  for (int attempt = 0; attempt < 1000; ++attempt) {
    const descriptor probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* name = reinterpret_cast<sockaddr*>(&address);
    if (!probe || bind(probe.get(), name, size) != 0 || getsockname(probe.get(), name, &size) != 0) {
      fail_with_errno("cannot find a free port on 127.0.0.1");
    }
    if (ports_.insert(ntohs(address.sin_port)).second) return ntohs(address.sin_port);
  }
  fail("cannot find a free port on 127.0.0.1");
}

std::string shell_word(const std::string& text) {
  std::string word = "'";
  for (const char each : text) word += each == '\'' ? std::string_view("'\\''") : std::string_view(&each, 1);
  return word + '\'';
}

child::child(session& owner, const std::string& command) : owner_(owner), log_(owner.new_path(".log")) {
  // A socket, unlike a pipe, can be written to without the risk of SIGPIPE.
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail_with_errno("socketpair");
  input_ = descriptor(ends[0]);
  id_ = spawn_shell(command, descriptor(ends[1]), file(log_, O_WRONLY | O_CREAT | O_APPEND));
}

// SIGTERM comes first, since a command such as `docker run` must pass it on to the real server.
child::~child() {
  const double began = owner_.now();
  while (!stop() && owner_.now() - began < seconds_to_obey_in_haste) usleep(2000);
  if (!is_gone()) {
    kill(-id_, SIGKILL);
    while (waitpid(-id_, nullptr, 0) > 0) {
    }
  }
  unlink(log_.c_str());
}

void child::send_line() const { send(input_.get(), "\n", 1, MSG_NOSIGNAL); }

bool child::is_gone() {
  int raw = 0;
  pid_t ended = 0;
  while (!gone_ && (ended = waitpid(-id_, &raw, WNOHANG)) != 0) {
    if (ended == id_) status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
    gone_ = ended < 0;
  }
  return gone_;
}

bool child::stop() {
  if (is_gone()) return true;
  if (!asked_to_stop_) {
    asked_to_stop_ = owner_.now();
    kill(-id_, SIGTERM);
  } else if (owner_.now() - *asked_to_stop_ > seconds_to_obey) {
    kill(-id_, SIGKILL);
  }
  return false;
}

std::optional<int> child::status() {
  static_cast<void>(is_gone());
  return status_;
}

std::string child::output() const { return read_whole_file(log_); }

std::string child::last_words() const {
  constexpr std::size_t most = 400;
  std::string text = output();
  text.erase(text.find_last_not_of(" \r\n") + 1);
  if (text.size() > most) text = "..." + text.substr(text.size() - most);
  std::ranges::replace(text, '\n', '|');
  return text.empty() ? "it printed nothing" : "it printed: " + printable(text);
}

finished_command run_command(session& owner, const std::string& command, const std::string& what,
                             double timeout) {
  const double began = owner.now();
  child running(owner, command);
  while (!running.status()) {
    if (owner.now() - began > timeout)
      fail("{} took over {:g} s (--timeout); {}", what, timeout, running.last_words());
    owner.show_progress([&] { return fmt::format("{:.0f} s so far", owner.now() - began); });
    owner.wait();
  }
  if (*running.status() != 0)
    fail("{} ended with status {}; {}", what, *running.status(), running.last_words());
  return {running.output(), owner.now() - began};
}

}  // namespace medusa::eval
