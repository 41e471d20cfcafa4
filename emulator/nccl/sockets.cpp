#include "emulator/nccl/sockets.hpp"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "emulator/nccl/errors.hpp"

namespace medusa::emulator::nccl {
namespace {

[[noreturn]] void fail_with_errno(const std::string& action) {
  throw failure(cause::system, "cannot " + action + ": " + std::strerror(errno));
}

descriptor make_socket(int flags) {
  descriptor created(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  if (!created) fail_with_errno("make a socket");
  return created;
}

void set_option(const descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Probes find a peer whose machine has gone without closing the connection.
descriptor tuned(descriptor connection) {
  set_option(connection, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(connection, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(connection, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set_option(connection, IPPROTO_TCP, TCP_KEEPINTVL, 2);
  return connection;
}

std::string name_of(int peer) { return peer >= 0 ? "rank " + std::to_string(peer) : "the rendezvous"; }

class message_in_flight {
 public:
  explicit message_in_flight(const message& wanted) : wanted_(&wanted), label_(wanted.about) {}

  [[nodiscard]] const message& wanted() const { return *wanted_; }

  // Moves what it can without waiting. Returns whether the message is complete.
  bool advance() {
    while (done_ < sizeof label_ + wanted_->bytes.size()) {
      const ssize_t moved = move_some();
      if (moved < 0 && errno == EAGAIN) return false;
      if (moved <= 0)
        throw failure(cause::remote, "the connection to " + name_of(wanted_->peer) + " was closed");
      done_ += static_cast<std::size_t>(moved);
      if (done_ >= sizeof label_ && label_ != wanted_->about) {
        throw failure(cause::usage, name_of(wanted_->peer) + " made another call, or gave other arguments");
      }
    }
    return true;
  }

 private:
  ssize_t move_some() {
    const std::size_t in_label = std::min(done_, sizeof label_);
    const std::span<std::byte> rest = wanted_->bytes.subspan(done_ - in_label);
    iovec parts[] = {{bytes_of(label_).data() + in_label, sizeof label_ - in_label},
                     {rest.data(), rest.size()}};
    msghdr header{.msg_iov = parts, .msg_iovlen = 2};
    return wanted_->way == direction::out ? sendmsg(wanted_->socket, &header, MSG_DONTWAIT | MSG_NOSIGNAL)
                                          : recvmsg(wanted_->socket, &header, MSG_DONTWAIT);
  }

  const message* wanted_;
  label label_;
  std::size_t done_ = 0;
};

}  // namespace

descriptor::~descriptor() {
  if (number_ >= 0) close(number_);
}

std::string to_string(const sockaddr_in& address) {
  char host[INET_ADDRSTRLEN] = {};
  inet_ntop(AF_INET, &address.sin_addr, host, sizeof host);
  return std::string(host) + ":" + std::to_string(ntohs(address.sin_port));
}

sockaddr_in address_of(const descriptor& socket) {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  if (getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0)
    fail_with_errno("find a socket's address");
  return address;
}

descriptor listen_at(const sockaddr_in& address) {
  descriptor listener = make_socket(SOCK_NONBLOCK);
  if (address.sin_port != 0) set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    fail_with_errno("listen at " + to_string(address));
  }
  return listener;
}

descriptor connect_to(const sockaddr_in& address) {
  descriptor connection = make_socket(0);
  const timeval patience{.tv_sec = 10};
  setsockopt(connection.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  while (connect(connection.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    if (errno != EINTR) return descriptor();
  }
  // With no listener, the kernel can pick that very port for this end, and connect it to itself.
  const sockaddr_in own = address_of(connection);
  if (own.sin_port == address.sin_port && own.sin_addr.s_addr == address.sin_addr.s_addr) return descriptor();
  return tuned(std::move(connection));
}

descriptor accept_from(const descriptor& listener) {
  descriptor connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (connection) return tuned(std::move(connection));
  if (errno != EAGAIN && errno != ECONNABORTED) fail_with_errno("accept a connection");
  return connection;
}

bool wait_for(std::span<pollfd> sockets, deadline end) {
  using std::chrono::milliseconds;
  for (;;) {
    const auto left = end ? std::max(std::chrono::ceil<milliseconds>(*end - std::chrono::steady_clock::now()),
                                     milliseconds(0))
                          : milliseconds(-1);
    const int ready = poll(sockets.data(), sockets.size(), static_cast<int>(left.count()));
    if (ready >= 0) return ready > 0;
    if (errno != EINTR) fail_with_errno("wait for a socket");
  }
}

void transfer(const std::vector<message>& messages, deadline end) {
  std::vector<message_in_flight> pending(messages.begin(), messages.end());
  while (!pending.empty()) {
    std::vector<message_in_flight> unfinished;
    std::vector<pollfd> blocked;
    for (message_in_flight& next : pending) {
      const message& wanted = next.wanted();
      const bool queued = std::any_of(blocked.begin(), blocked.end(),
                                      [&](const pollfd& one) { return one.fd == wanted.socket; });
      if (!queued && next.advance()) continue;
      if (!queued)
        blocked.push_back({wanted.socket, wanted.way == direction::in ? short{POLLIN} : short{POLLOUT}});
      unfinished.push_back(next);
    }
    pending = std::move(unfinished);
    if (!pending.empty() && !wait_for(blocked, end))
      throw failure(cause::remote, "timed out waiting for " + name_of(pending.front().wanted().peer));
  }
}

bool read_greeting(const descriptor& socket, const label& expected, std::span<std::byte> bytes) {
  try {
    transfer({{socket.get(), direction::in, -1, expected, bytes}}, in_seconds(30));
    return true;
  } catch (const failure&) {
    return false;
  }
}

}  // namespace medusa::emulator::nccl
