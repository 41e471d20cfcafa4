#include "evaluation/live/harness.hpp"

#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "support/text.hpp"

namespace medusa::eval {
namespace {

constexpr double seconds_between_progress = 5;

}  // namespace

live_harness::live_harness(std::string folder, std::function<bool()> stop_asked)
    : folder_(std::move(folder)), stop_asked_(std::move(stop_asked)), events_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!events_) fail_with_errno("epoll_create1");
  // Adopt the processes that an engine leaves behind when it ends, so that waitpid reports their end too.
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) fail_with_errno("prctl(PR_SET_CHILD_SUBREAPER)");
  // Each request in flight needs a socket, so raise the limit on open files.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = std::max(files.rlim_cur, std::min<rlim_t>(files.rlim_max, 65536));
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

double live_harness::now() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began_).count();
}

void live_harness::wait(double seconds) {
  std::array<epoll_event, 256> news;
  const auto milliseconds = static_cast<int>(std::ceil(std::clamp(seconds, 0.0, 0.05) * 1000));
  epoll_wait(events_.get(), news.data(), news.size(), milliseconds);
  if (stop_asked_()) throw interruption();
}

void live_harness::watch(const descriptor& socket) const {
  epoll_event wanted{.events = EPOLLIN | EPOLLOUT | EPOLLET};
  if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, socket.get(), &wanted) != 0) fail_with_errno("epoll_ctl");
}

void live_harness::announce(const std::string& title) {
  title_ = title;
  last_progress_ = now();
  log_line(title);
}

void live_harness::show_progress(const std::function<std::string()>& line) {
  if (now() - last_progress_ < seconds_between_progress) return;
  last_progress_ = now();
  log_line(fmt::format("{}: {}", title_, line()));
}

std::string live_harness::new_path(const std::string& ending) {
  return fmt::format("{}/{}{}", folder_, ++paths_, ending);
}

int live_harness::new_port() {
  constexpr std::size_t remembered = 4096;
  if (ports_.size() > remembered) ports_.clear();
  for (int attempt = 0; attempt < 1000; ++attempt) {
    const descriptor unused(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* name = reinterpret_cast<sockaddr*>(&address);
    if (!unused || bind(unused.get(), name, size) != 0 || getsockname(unused.get(), name, &size) != 0) {
      fail_with_errno("cannot find a free port on 127.0.0.1");
    }
    if (ports_.insert(ntohs(address.sin_port)).second) return ntohs(address.sin_port);
  }
  fail("cannot find a free port on 127.0.0.1");
}

}  // namespace medusa::eval
