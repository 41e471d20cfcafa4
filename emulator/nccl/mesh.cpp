#include "emulator/nccl/mesh.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <tuple>

#include "emulator/nccl/settings.hpp"

namespace medusa::emulator::nccl {
namespace {

constexpr std::uint64_t link_magic = 0x6b6e696c'6c63636e;
constexpr std::uint64_t gather_magic = 0x68746167'6c63636e;

struct split_request {
  int colour = 0;
  int key = 0;
  std::int64_t rank = 0;
  member self;
};

void require_own_gpus(const std::vector<member>& members) {
  if (ranks_may_share_a_gpu()) return;
  for (std::size_t one = 0; one < members.size(); ++one) {
    for (std::size_t other = 0; other < one; ++other) {
      if (members[one].host != members[other].host || members[one].gpu != members[other].gpu) continue;
      throw failure(cause::usage, "ranks " + std::to_string(other) + " and " + std::to_string(one) +
                                      " are on one GPU. Give each its own, with MEDUSA_EMULATOR_DEVICES, or "
                                      "set NCCL_MULTI_RANK_GPU_ENABLE=1.");
    }
  }
}

[[noreturn]] void fail_as_gone(int peer) {
  throw failure(cause::remote, "rank " + std::to_string(peer) + " ended or failed before it connected");
}

}  // namespace

mesh::mesh(std::uint64_t id, int rank, std::vector<member> members, descriptor listener)
    : id_(id), rank_(rank), members_(std::move(members)), listener_(std::move(listener)) {
  require_own_gpus(members_);
  const deadline end = in_seconds(timeout_seconds());
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) open({channel::control, peer});
  }
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) await({channel::control, peer}, end);
  }
}

void mesh::open(link wanted) {
  if (socket(wanted, direction::out) >= 0) return;
  descriptor connection = connect_to(members_[wanted.peer].address);
  if (!connection) {
    throw failure(cause::remote, "cannot reach rank " + std::to_string(wanted.peer) + " at " +
                                     to_string(members_[wanted.peer].address));
  }
  link seen_by_peer{wanted.purpose, rank_};
  transfer({{connection.get(), direction::out, wanted.peer, {link_magic, id_}, bytes_of(seen_by_peer)}});
  keep(wanted, direction::out, std::move(connection));
}

void mesh::await(link wanted, deadline end) {
  // A peer may connect and then end, so its end counts only after the waiting connections.
  for (bool peer_ended = false; !is_complete(wanted);) {
    require(!closed_, cause::usage, "the communicator was aborted");
    if (descriptor connection = accept_from(listener_)) {
      link offered;
      if (read_greeting(connection, {link_magic, id_}, bytes_of(offered)))
        keep(offered, direction::in, std::move(connection));
      continue;
    }
    if (peer_ended) fail_as_gone(wanted.peer);
    pollfd watched[] = {{listener_.get(), POLLIN},
                        {socket({channel::control, wanted.peer}, direction::out), POLLRDHUP}};
    if (!wait_for(watched, end))
      throw failure(cause::remote, "timed out waiting for rank " + std::to_string(wanted.peer));
    peer_ended = watched[1].revents != 0;
  }
}

int mesh::socket(link wanted, direction way) const {
  const std::lock_guard lock(mutex_);
  const auto found = connections_.find({wanted, way});
  return found == connections_.end() ? -1 : found->second.get();
}

void mesh::keep(link made, direction way, descriptor connection) {
  const std::lock_guard lock(mutex_);
  require(!closed_, cause::usage, "the communicator was aborted");
  connections_.try_emplace({made, way}, std::move(connection));
}

bool mesh::is_on_one_host() const {
  return std::all_of(members_.begin(), members_.end(),
                     [&](const member& one) { return one.host == members_[0].host; });
}

void mesh::gather_in_place(std::span<std::byte> all) {
  const std::size_t each = all.size() / members_.size();
  const label about{gather_magic, ++gathers_, each};
  std::vector<message> messages;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank_) continue;
    const link control{channel::control, peer};
    messages.push_back(
        {socket(control, direction::out), direction::out, peer, about, all.subspan(rank_ * each, each)});
    messages.push_back(
        {socket(control, direction::in), direction::in, peer, about, all.subspan(peer * each, each)});
  }
  transfer(messages);
}

std::shared_ptr<mesh> mesh::split(int colour, int key) {
  member self = members_[rank_];
  self.address.sin_port = 0;
  descriptor listener = listen_at(self.address);
  self.address = address_of(listener);

  std::vector<split_request> requests = gather(split_request{colour, key, rank_, self});
  if (colour < 0) return nullptr;

  std::erase_if(requests, [&](const split_request& one) { return one.colour != colour; });
  std::sort(requests.begin(), requests.end(), [](const split_request& one, const split_request& other) {
    return std::tie(one.key, one.rank) < std::tie(other.key, other.rank);
  });
  std::vector<member> members;
  int rank = 0;
  for (const split_request& one : requests) {
    if (one.rank == rank_) rank = static_cast<int>(members.size());
    members.push_back(one.self);
  }
  return std::make_shared<mesh>(id_ + gathers_, rank, std::move(members), std::move(listener));
}

// The descriptors stay open, since other threads may be using their numbers.
void mesh::close(cause why) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  error_ = why;
  closed_ = true;
  shutdown(listener_.get(), SHUT_RDWR);
  for (const auto& [name, connection] : connections_) shutdown(connection.get(), SHUT_RDWR);
}

}  // namespace medusa::emulator::nccl
