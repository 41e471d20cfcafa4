#include "samples/llm/parallel/channel.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <memory>
#include <thread>

#include "samples/llm/log.hpp"
#include "samples/llm/stopwatch.hpp"

namespace medusa::llm {
namespace {

constexpr std::uint32_t largest_message = 1 << 28;
constexpr int seconds_to_say_hello = 5;
constexpr int seconds_to_exit = 30;
constexpr int seconds_of_silence = 30;  // before a host that does not answer counts as lost

struct header {
  message_kind kind;
  std::uint32_t bytes;
};

bool receive_all(int socket, void* destination, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = recv(socket, static_cast<char*>(destination) + done, bytes - done, 0);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

template <typename T>
void set_option(const channel& end, int level, int option, T value) {
  setsockopt(end.socket(), level, option, &value, sizeof value);
}

void tune(const channel& end) {
  set_option(end, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(end, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(end, IPPROTO_TCP, TCP_KEEPIDLE, 5);
  set_option(end, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(end, IPPROTO_TCP, TCP_USER_TIMEOUT, seconds_of_silence * 1000);
}

using resolved = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

resolved resolve(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  const std::string port = colon == std::string::npos ? "" : address.substr(colon + 1);
  if (port.empty() || port.size() > 5 || port.find_first_not_of("0123456789") != std::string::npos ||
      std::stoi(port) == 0 || std::stoi(port) > 65535) {
    fail("--rendezvous takes HOST:PORT with a port from 1 to 65535, not \"{}\"", address);
  }
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &found);
  if (error != 0) fail("cannot resolve {}: {}", address, gai_strerror(error));
  return {found, freeaddrinfo};
}

channel open_socket(const addrinfo& place) {
  channel end(socket(place.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (end.socket() < 0) fail("cannot open a socket: {}", std::strerror(errno));
  return end;
}

std::string hello_from(int rank, int ranks) { return fmt::format("rank {} of {}", rank, ranks); }

// Nothing if the caller is not a rank at all, such as a health probe.
std::optional<std::string> read_hello(const channel& caller) {
  set_option(caller, SOL_SOCKET, SO_RCVTIMEO, timeval{.tv_sec = seconds_to_say_hello});
  const std::optional<message> hello = caller.receive();
  set_option(caller, SOL_SOCKET, SO_RCVTIMEO, timeval{});
  if (!hello || hello->kind != message_kind::hello) return std::nullopt;
  return hello->bytes;
}

}  // namespace

channel::~channel() {
  if (socket_ >= 0) close(socket_);
}

channel& channel::operator=(channel&& other) noexcept {
  std::swap(socket_, other.socket_);
  return *this;
}

void channel::send(message_kind kind, std::string_view bytes) const {
  const header head{kind, static_cast<std::uint32_t>(bytes.size())};
  const std::string frame = std::string(reinterpret_cast<const char*>(&head), sizeof head).append(bytes);
  for (std::size_t done = 0; done < frame.size();) {
    const ssize_t count = ::send(socket_, frame.data() + done, frame.size() - done, MSG_NOSIGNAL);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return;
    done += count;
  }
}

std::optional<message> channel::receive() const {
  header head{};
  if (!receive_all(socket_, &head, sizeof head) || head.bytes > largest_message) return std::nullopt;
  message received{head.kind, std::string(head.bytes, '\0')};
  if (!receive_all(socket_, received.bytes.data(), head.bytes)) return std::nullopt;
  return received;
}

std::pair<channel, pid_t> start_rank(std::vector<std::string> arguments, int rank) {
  int sockets[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0) {
    fail("cannot open a socket: {}", std::strerror(errno));
  }
  channel ours(sockets[0]);
  const channel theirs(sockets[1]);
  arguments.insert(arguments.begin() + 1,
                   {"--rank", std::to_string(rank), "--channel", std::to_string(ours.socket())});
  std::vector<char*> words(arguments.size() + 1);
  std::ranges::transform(arguments, words.begin(), [](std::string& word) { return word.data(); });
  const auto program = std::filesystem::read_symlink("/proc/self/exe");

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  // A copy stays open across exec. It takes the number of our end, because glibc 2.28 ignores a copy onto
  // itself.
  posix_spawn_file_actions_adddup2(&files, theirs.socket(), ours.socket());
  pid_t child = -1;
  const int error = posix_spawn(&child, program.c_str(), &files, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) fail("cannot start rank {}: {}", rank, std::strerror(error));
  return {std::move(ours), child};
}

bool reap(const std::vector<pid_t>& children) {
  const stopwatch waited;
  bool succeeded = true;
  for (const pid_t child : children) {
    int status = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
      if (waited.seconds() > seconds_to_exit) kill(child, SIGKILL);
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    succeeded &= status == 0;
  }
  return succeeded;
}

std::vector<channel> accept_ranks(const std::string& address, int ranks, int seconds) {
  const resolved place = resolve(address);
  const channel listener = open_socket(*place);
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(listener.socket(), place->ai_addr, place->ai_addrlen) != 0 ||
      listen(listener.socket(), SOMAXCONN) != 0) {
    fail("cannot listen at {}: {}", address, std::strerror(errno));
  }

  const stopwatch waited;
  std::vector<channel> channels(ranks - 1);
  for (int missing = 1; missing < ranks;) {
    if (waited.seconds() > seconds) fail("rank {} did not come to {} in {} s", missing, address, seconds);
    pollfd waiting{.fd = listener.socket(), .events = POLLIN};
    if (poll(&waiting, 1, 100) <= 0) continue;
    channel caller(accept4(listener.socket(), nullptr, nullptr, SOCK_CLOEXEC));
    const std::optional<std::string> hello = read_hello(caller);
    if (!hello) continue;
    int rank = 1;
    while (rank < ranks && *hello != hello_from(rank, ranks)) ++rank;
    if (rank == ranks) fail("{:.40} came to {}, where {} ranks meet", *hello, address, ranks);
    if (channels[rank - 1].socket() >= 0) fail("rank {} came to {} twice", rank, address);
    tune(caller);
    channels[rank - 1] = std::move(caller);
    while (missing < ranks && channels[missing - 1].socket() >= 0) ++missing;
  }
  return channels;
}

channel join_rank_0(const std::string& address, int rank, int ranks, int seconds) {
  const resolved place = resolve(address);
  for (const stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    channel end = open_socket(*place);
    tune(end);
    if (connect(end.socket(), place->ai_addr, place->ai_addrlen) == 0) {
      end.send(message_kind::hello, hello_from(rank, ranks));
      return end;
    }
    if (waited.seconds() > seconds) {
      fail("rank 0 did not answer at {} in {} s: {}", address, seconds, std::strerror(errno));
    }
  }
}

}  // namespace medusa::llm
