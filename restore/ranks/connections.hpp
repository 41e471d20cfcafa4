// NCCL connects to a peer when a call first needs it, and cannot do so under stream capture. So before a
// stage's graphs are built, each distinct NCCL call in them runs once for real, on temporary buffers.
//
// NCCL pairs the calls of different ranks by their order. If one rank ran a call and its partners did not, it
// would be paired with one of the engine's later calls, and every result after that would be wrong. So the
// ranks first check, in their vote, that their plans pair up.
#pragma once

#include <map>
#include <set>

#include "restore/archive/restored_stage.hpp"
#include "runtime/driver/devices.hpp"

namespace medusa {

class connection_plan {
 public:
  // Adds the calls of the stage's next graph that has any. Calls that were seen before are left out.
  void add(const graph& model, const stage_record& stage);
  // A checksum for the vote. Each call adds a hash on one rank and subtracts it on a partner. So the sum over
  // all ranks, modulo 2^64, is 0 if every planned call has all its partners in the same order.
  [[nodiscard]] std::uint64_t balance() const { return balance_; }
  // Runs the calls that were planned for one graph. Graphs are numbered in the order of `add`.
  void run(std::size_t graph_number, const restored_stage& stage, device_table& devices) const;

 private:
  // A channel is a sequence of calls that NCCL pairs up in order: all of a communicator's collectives, or its
  // sends to one peer, or its receives from one peer.
  using channel = std::tuple<std::uint32_t, collective, std::uint32_t>;

  void count(const collective_call& call, const communicator_record& group);

  std::vector<std::vector<collective_node>> by_graph_;
  std::set<std::pair<channel, digest>> seen_;
  std::map<channel, std::uint64_t> lengths_;  // how many calls are planned on each channel
  std::uint64_t balance_ = 0;
};

[[nodiscard]] std::vector<live_collective> live_calls(const collective_node& node,
                                                      const restored_stage& stage);

}  // namespace medusa
