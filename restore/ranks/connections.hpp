// NCCL connects to peers at first use, which it cannot do under capture. So before a stage's calls are
// captured, each distinct one runs once for real, on temporary buffers.
//
// A call that its partners do not run too would meet one of the engine's later calls, and shift every
// result after it. So the ranks first make sure, in their vote, that their plans pair up.
#pragma once

#include <map>
#include <set>

#include "restore/archive/restored_stage.hpp"
#include "runtime/driver/devices.hpp"

namespace medusa {

class connection_plan {
 public:
  // Plans for the stage's next graph with NCCL calls.
  void add(const graph& model, const stage_record& stage);
  // The sum of this over all ranks wraps to 0 if each planned call has all its partners, in order.
  [[nodiscard]] std::uint64_t balance() const { return balance_; }
  void run(std::size_t graph_number, const restored_stage& stage, device_table& devices) const;

 private:
  // Calls that pair up in order: a communicator's collectives, or its sends to or receives from one peer.
  using channel = std::tuple<std::uint32_t, collective, std::uint32_t>;

  void count(const collective_call& call, const communicator_record& group);

  std::vector<std::vector<collective_node>> by_graph_;
  std::set<std::pair<channel, digest>> seen_;
  std::map<channel, std::uint64_t> lengths_;
  std::uint64_t balance_ = 0;
};

[[nodiscard]] std::vector<live_collective> live_calls(const collective_node& node,
                                                      const restored_stage& stage);

}  // namespace medusa
