// The connections between the ranks of a communicator.
//
// A link is two connections, one made by each side and carrying that side's messages. So a link is
// complete only when both ranks have asked for it. Control links are made at once, and show whether a
// peer is alive. The others are made at first use.
#pragma once

#include <atomic>
#include <compare>
#include <map>
#include <memory>
#include <mutex>

#include "emulator/nccl/errors.hpp"
#include "emulator/nccl/sockets.hpp"

namespace medusa::emulator::nccl {

// What each rank tells the others.
struct member {
  sockaddr_in address{};
  std::uint64_t host = 0;
  std::array<char, 16> gpu{};
};

// Sends to a higher rank go upward, so each direction of a pair is connected by its own first use.
enum class channel { control, collective, upward, downward };

struct link {
  channel purpose = channel::control;
  int peer = 0;

  auto operator<=>(const link&) const = default;
};

class mesh {
 public:
  // Returns when every rank has done the same. Only ranks with this `id` can connect.
  mesh(std::uint64_t id, int rank, std::vector<member> members, descriptor listener);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }

  // A rank opens all the links that it needs before it awaits any.
  void open(link wanted);
  void await(link wanted, deadline end = std::nullopt);
  [[nodiscard]] bool is_complete(link wanted) const { return socket(wanted, direction::in) >= 0; }
  [[nodiscard]] int socket(link wanted, direction way) const;  // or -1

  [[nodiscard]] bool is_on_one_host() const;

  // Collective. Returns every rank's value, in rank order.
  template <class T>
  [[nodiscard]] std::vector<T> gather(const T& own) {
    std::vector<T> all(members_.size(), own);
    gather_in_place(std::as_writable_bytes(std::span(all)));
    return all;
  }
  // Collective. Null for a negative colour.
  [[nodiscard]] std::shared_ptr<mesh> split(int colour, int key);

  // Ends every wait, here and on the ranks that wait for this one. The first cause is kept.
  void close(cause why);
  [[nodiscard]] bool is_closed() const { return closed_; }
  [[nodiscard]] cause error() const { return error_; }

 private:
  void gather_in_place(std::span<std::byte> all);
  void keep(link made, direction way, descriptor connection);

  std::uint64_t id_;
  int rank_;
  std::vector<member> members_;
  descriptor listener_;
  std::uint64_t gathers_ = 0;
  mutable std::mutex mutex_;
  std::map<std::pair<link, direction>, descriptor> connections_;
  std::atomic<bool> closed_ = false;
  std::atomic<cause> error_ = cause::none;
};

}  // namespace medusa::emulator::nccl
