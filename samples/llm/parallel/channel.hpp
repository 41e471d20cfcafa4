// Sockets between rank 0 and the other ranks, and the two ways to make them.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace medusa::llm {

enum class message_kind : std::uint32_t { hello = 0x4d4c4c4d, data, goodbye, failure };

struct message {
  message_kind kind = message_kind::data;
  std::string bytes;
};

class channel {
 public:
  explicit channel(int socket = -1) : socket_(socket) {}
  ~channel();
  channel(channel&& other) noexcept : socket_(std::exchange(other.socket_, -1)) {}
  channel& operator=(channel&& other) noexcept;

  [[nodiscard]] int socket() const { return socket_; }

  // A broken connection shows only in `receive`, which then returns nothing.
  void send(message_kind kind, std::string_view bytes) const;
  [[nodiscard]] std::optional<message> receive() const;

 private:
  int socket_;
};

// Starts this program again as `rank`, with `arguments`, connected to this process.
[[nodiscard]] std::pair<channel, pid_t> start_rank(std::vector<std::string> arguments, int rank);

// Waits for processes that start_rank made, and kills any that take too long. Returns whether all
// of them succeeded.
bool reap(const std::vector<pid_t>& children);

// Ranks that were started separately meet at HOST:PORT, in any order. Rank 0 gets the channels of
// ranks 1 and up.
[[nodiscard]] std::vector<channel> accept_ranks(const std::string& address, int ranks, int seconds);
[[nodiscard]] channel join_rank_0(const std::string& address, int rank, int ranks, int seconds);

}  // namespace medusa::llm
