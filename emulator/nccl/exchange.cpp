#include "emulator/nccl/exchange.hpp"

#include <algorithm>
#include <cstring>

#include "emulator/nccl/reduction.hpp"
#include "emulator/nccl/staging.hpp"

namespace medusa::emulator::nccl {
namespace {

enum class ranks { all, peer, self };

// Each sender gives one piece to each receiver. A receiver of all ranks' pieces keeps them in rank order.
struct pattern {
  ranks senders;
  ranks receivers;
  bool own_piece_for_each;
  bool reduces;
};

pattern pattern_of(call_kind kind) {
  switch (kind) {
    case call_kind::all_reduce: return {ranks::all, ranks::all, false, true};
    case call_kind::reduce: return {ranks::all, ranks::peer, false, true};
    case call_kind::reduce_scatter: return {ranks::all, ranks::all, true, true};
    case call_kind::broadcast: return {ranks::peer, ranks::all, false, false};
    case call_kind::all_gather: return {ranks::all, ranks::all, false, false};
    case call_kind::all_to_all: return {ranks::all, ranks::all, true, false};
    case call_kind::gather: return {ranks::all, ranks::peer, false, false};
    case call_kind::scatter: return {ranks::peer, ranks::all, true, false};
    case call_kind::send: return {ranks::self, ranks::peer, false, false};
    default: return {ranks::peer, ranks::self, false, false};
  }
}

// One rank's share of a call, in bytes.
class share {
 public:
  explicit share(const call& made)
      : made_(made),
        how_(pattern_of(made.kind)),
        piece_(made.piece_bytes()),
        self_(made.owner->peers->rank()),
        size_(made.owner->peers->size()) {}

  [[nodiscard]] bool sends() const {
    return made_.kind != call_kind::receive && includes(how_.senders, self_);
  }
  [[nodiscard]] bool receives() const {
    return made_.kind != call_kind::send && includes(how_.receivers, self_);
  }
  [[nodiscard]] bool reduces() const { return how_.reduces && receives(); }
  [[nodiscard]] std::size_t sent() const {
    return sends() ? piece_ * (how_.own_piece_for_each ? size_ : 1) : 0;
  }
  [[nodiscard]] std::size_t received() const {
    return receives() ? piece_ * (how_.senders == ranks::all ? size_ : 1) : 0;
  }
  [[nodiscard]] std::size_t result() const { return reduces() ? piece_ : received(); }

  [[nodiscard]] std::span<std::byte> piece_for(int peer, std::byte* input) const {
    if (!sends() || !includes(how_.receivers, peer)) return {};
    return {input + (how_.own_piece_for_each ? peer * piece_ : 0), piece_};
  }

  [[nodiscard]] std::span<std::byte> piece_from(int peer, std::byte* output) const {
    if (!receives() || !includes(how_.senders, peer)) return {};
    return {output + (how_.senders == ranks::all ? peer * piece_ : 0), piece_};
  }

 private:
  [[nodiscard]] bool includes(ranks set, int rank) const {
    return set == ranks::all || rank == (set == ranks::peer ? made_.peer : self_);
  }

  const call& made_;
  pattern how_;
  std::size_t piece_;
  int self_;
  std::size_t size_;
};

std::size_t aligned(std::size_t bytes) {
  return (bytes + staging_alignment - 1) / staging_alignment * staging_alignment;
}

channel channel_of(const call& made) {
  if (made.is_collective()) return channel::collective;
  const bool peer_is_higher = made.peer > made.owner->peers->rank();
  return peer_is_higher == (made.kind == call_kind::send) ? channel::upward : channel::downward;
}

// Mixing registered and other buffers in one collective is undefined, so ranks must agree on this too. In a
// collective with a root, only some ranks have both buffers.
std::uint64_t registrations_of(const call& made) {
  const pattern how = pattern_of(made.kind);
  if (how.senders != ranks::all || how.receivers != ranks::all) return 0;
  const registered_buffers& registered = made.owner->resources->registered;
  return static_cast<std::uint64_t>(registered.kind_at(made.input)) << 8 |
         static_cast<std::uint64_t>(registered.kind_at(made.output));
}

label label_of(const call& made) {
  if (!made.is_collective()) return {static_cast<std::uint64_t>(call_kind::send), made.piece_bytes()};
  return {static_cast<std::uint64_t>(made.kind), made.count,
          static_cast<std::uint64_t>(made.type << 8 | made.op), registrations_of(made) << 32 | made.peer};
}

}  // namespace

std::size_t call::piece_bytes() const { return count * element_bytes(type); }

std::vector<link> links_of(const call& made) {
  std::vector<link> links;
  for (int peer = 0; peer < made.owner->peers->size(); ++peer) {
    if (peer != made.owner->peers->rank() && (made.is_collective() || peer == made.peer))
      links.push_back({channel_of(made), peer});
  }
  return links;
}

std::vector<communicator*> communicators_of(const std::vector<call>& calls) {
  std::vector<communicator*> owners;
  for (const call& made : calls) {
    if (std::find(owners.begin(), owners.end(), made.owner.get()) == owners.end())
      owners.push_back(made.owner.get());
  }
  return owners;
}

exchange::exchange(const std::vector<call>& calls) {
  for (communicator* owner : communicators_of(calls)) {
    std::vector<call> own = calls;
    std::erase_if(own, [&](const call& made) { return made.owner.get() != owner; });
    add_communicator(*owner, own);
    require(
        std::equal(to_self_.begin(), to_self_.end(), from_self_.begin(), from_self_.end(),
                   [](const message& sent, const message& received) { return sent.about == received.about; }),
        cause::usage, "a send to oneself needs a receive of its size in the same group");
  }
}

void exchange::add_communicator(communicator& owner, const std::vector<call>& calls) {
  std::size_t size = staging_alignment;
  for (const call& made : calls) size += aligned(share(made).sent()) + aligned(share(made).received());
  const staging_area& area = owner.resources->staging(size);
  participants_.push_back({owner.peers, area.bytes()});

  std::size_t next = staging_alignment;
  for (const call& made : calls) {
    const share mine(made);
    const std::size_t input = std::exchange(next, next + aligned(mine.sent()));
    const std::size_t output = std::exchange(next, next + aligned(mine.received()));
    inputs.push_back({owner.resources.get(), &area, made.input, input, mine.sent()});
    outputs.push_back({owner.resources.get(), &area, made.output, output, mine.result()});
    // In a collective, even ranks with no data for each other compare their arguments.
    for (int peer = 0; peer < owner.peers->size(); ++peer) {
      if (!made.is_collective() && peer != made.peer) continue;
      if (made.kind != call_kind::receive)
        add_message(made, direction::out, peer, mine.piece_for(peer, area.bytes() + input));
      if (made.kind != call_kind::send)
        add_message(made, direction::in, peer, mine.piece_from(peer, area.bytes() + output));
    }
    if (mine.reduces())
      reductions_.push_back({area.bytes() + output, made.count, owner.peers->size(), made.type, made.op});
  }
}

void exchange::add_message(const call& made, direction way, int peer, std::span<std::byte> bytes) {
  const mesh& peers = *made.owner->peers;
  const message added{peers.socket({channel_of(made), peer}, way), way, peer, label_of(made), bytes};
  if (peer != peers.rank()) return messages_.push_back(added);
  // A collective's two halves go in front, so that they never come between a send and its receive.
  std::vector<message>& local = way == direction::out ? to_self_ : from_self_;
  local.insert(made.is_collective() ? local.begin() : local.end(), added);
}

void exchange::move_data() {
  for (const participant& one : participants_)
    require(!one.peers->is_closed(), cause::usage, "the communicator has failed");
  for (std::size_t at = 0; at < to_self_.size(); ++at)
    std::copy(to_self_[at].bytes.begin(), to_self_[at].bytes.end(), from_self_[at].bytes.begin());
  transfer(messages_);
  for (const pending_reduction& one : reductions_) reduce(one.arrays, one.count, one.ranks, one.type, one.op);
}

void exchange::run() noexcept {
  const auto fail = [&](cause why, const char* reason) {
    for (const participant& one : participants_) {
      if (!one.peers->is_closed()) report("rank " + std::to_string(one.peers->rank()) + ": " + reason);
      one.peers->close(why);
    }
  };
  bool succeeded = false;
  try {
    move_data();
    succeeded = true;
  } catch (const failure& error) {
    fail(error.why(), error.what());
  } catch (const std::exception& error) {
    fail(cause::internal, error.what());
  }
  for (const participant& one : participants_) {
    const staging_state state = succeeded                           ? results_ready
                                : one.peers->error() == cause::none ? aborted
                                                                    : failed;
    std::memcpy(one.state, &state, sizeof state);
  }
  if (!captured) retired = true;
}

}  // namespace medusa::emulator::nccl
