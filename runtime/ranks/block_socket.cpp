#include "runtime/ranks/block_socket.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "runtime/ranks/socket_name.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"
#include "support/thread.hpp"

namespace medusa {
namespace {

// A request holds an address and a serial. An answer holds an offset and a size, and carries the
// descriptor; a refusal is a closed connection.
struct message {
  std::array<std::uint64_t, 2> words{};
  iovec data{words.data(), sizeof words};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1};
};

template <typename Call>
auto uninterrupted(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

descriptor new_socket() {
  descriptor made(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (!made) fail_with_errno("cannot make a socket to share memory");
  return made;
}

void limit_waiting(const descriptor& connection, time_t seconds) {
  const timeval limit{seconds, 0};
  setsockopt(connection.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  setsockopt(connection.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

// An abstract socket has no permissions, so both ends check who is at the other.
void require_same_user(const descriptor& connection) {
  ucred peer{};
  socklen_t length = sizeof peer;
  if (getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 || peer.uid != geteuid()) {
    fail("the process that exported the buffer belongs to another user");
  }
}

void send_words(const descriptor& connection, std::array<std::uint64_t, 2> words, int attached = -1) {
  message sent{words};
  if (attached >= 0) {
    sent.header.msg_control = sent.control.data();
    sent.header.msg_controllen = sent.control.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&sent.header);
    *rights = {.cmsg_len = CMSG_LEN(sizeof attached), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &attached, sizeof attached);
  }
  if (uninterrupted([&] { return sendmsg(connection.get(), &sent.header, MSG_NOSIGNAL); }) < 0) {
    fail_with_errno("cannot write to the process that exported the buffer");
  }
}

std::array<std::uint64_t, 2> receive_words(const descriptor& connection, descriptor& attached) {
  message received;
  received.header.msg_control = received.control.data();
  received.header.msg_controllen = CMSG_LEN(sizeof(int));
  const ssize_t count =
      uninterrupted([&] { return recvmsg(connection.get(), &received.header, MSG_CMSG_CLOEXEC); });
  if (count < 0) fail_with_errno("no answer came from the process that exported the buffer");
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&received.header);
      rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
    attached = descriptor(number);
  }
  if (count != sizeof received.words)
    fail("the process that exported the buffer refuses it; it may have freed it");
  return received.words;
}

void answer(const descriptor& connection, const block_provider& provider) {
  require_same_user(connection);
  limit_waiting(connection, 5);
  descriptor unwanted;
  const auto [address, serial] = receive_words(connection, unwanted);
  const shared_block block = provider(address, serial);
  send_words(connection, {block.offset, block.size}, block.memory.get());
}

}  // namespace

void serve_blocks(std::uint64_t token, block_provider provider) {
  const socket_name name(token);
  auto listener = std::make_shared<descriptor>(new_socket());
  if (bind(listener->get(), name.get(), name.length) != 0 || listen(listener->get(), SOMAXCONN) != 0) {
    fail_with_errno("cannot listen on a socket to share memory");
  }
  start_thread("medusa-ipc", [listener, provider = std::move(provider)] {
    while (true) {
      const descriptor connection(accept4(listener->get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (!connection && (errno == EBADF || errno == ENOTSOCK)) return;  // the program closed it
      if (!connection) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      try {
        if (connection) answer(connection, provider);
      } catch (const driver_error& failure) {
        log_line(std::string("a buffer cannot be shared with another process: ") + failure.what());
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the asker reports the refusal
      }
    }
  }).detach();
}

shared_block fetch_block(std::uint64_t token, std::uint64_t address, std::uint64_t serial) {
  const socket_name name(token);
  const descriptor connection = new_socket();
  constexpr std::uint64_t longest_wait = 60;
  const std::uint64_t timeout = settings::peer_timeout_seconds();
  limit_waiting(connection,
                static_cast<time_t>(timeout != 0 ? std::min(timeout, longest_wait) : longest_wait));
  if (uninterrupted([&] { return connect(connection.get(), name.get(), name.length); }) != 0) {
    fail_with_errno(
        "cannot reach the process that exported the buffer; it must be running, in this network namespace");
  }
  require_same_user(connection);
  send_words(connection, {address, serial});
  shared_block block;
  const auto [offset, size] = receive_words(connection, block.memory);
  if (!block.memory)
    fail("the buffer's descriptor did not arrive; this process may have too many files open");
  block.offset = offset;
  block.size = size;
  return block;
}

}  // namespace medusa
