// TCP over IPv4. Every wait blocks in poll, because ranks outnumber cores.
#pragma once

#include <netinet/in.h>
#include <poll.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace medusa::emulator::nccl {

using deadline = std::optional<std::chrono::steady_clock::time_point>;

[[nodiscard]] inline deadline in_seconds(int seconds) {
  return std::chrono::steady_clock::now() + std::chrono::seconds(seconds);
}

class descriptor {
 public:
  explicit descriptor(int number = -1) : number_(number) {}
  ~descriptor();
  descriptor(descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  descriptor& operator=(descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

[[nodiscard]] std::string to_string(const sockaddr_in& address);
[[nodiscard]] sockaddr_in address_of(const descriptor& socket);
[[nodiscard]] descriptor listen_at(const sockaddr_in& address);

// Empty if nothing listens there, or nothing can reach it.
[[nodiscard]] descriptor connect_to(const sockaddr_in& address);

// Empty if no connection is waiting.
[[nodiscard]] descriptor accept_from(const descriptor& listener);

// Returns false if the time is up before any of them is ready.
[[nodiscard]] bool wait_for(std::span<pollfd> sockets, deadline end);

// What a message is, which its sender and receiver must agree on.
using label = std::array<std::uint64_t, 4>;

enum class direction { in, out };

struct message {
  int socket = -1;
  direction way = direction::in;
  int peer = -1;  // the other end's rank, for errors; negative if it is no rank
  label about{};
  std::span<std::byte> bytes;
};

template <class T>
[[nodiscard]] std::span<std::byte> bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

// Moves all the messages at once, and those of one socket in order.
void transfer(const std::vector<message>& messages, deadline end = std::nullopt);

// Reads what a new connection says first. Returns false if that is anything else.
[[nodiscard]] bool read_greeting(const descriptor& socket, const label& expected, std::span<std::byte> bytes);

}  // namespace medusa::emulator::nccl
