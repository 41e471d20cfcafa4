// Builds graphs with NCCL calls, by issuing the calls again under capture at their places.
// Every rank must do so for the same graphs in the same order, since NCCL may wait for the others.
#pragma once

#include <set>

#include "restore/nodes.hpp"
#include "runtime/process.hpp"

namespace medusa {

[[nodiscard]] std::set<ncclComm_t> communicators_of(const graph& model, const restored_stage& stage);

class collective_builder {
 public:
  explicit collective_builder(process_state& process) : process_(process) {}

  // NCCL connects to peers at first use, which it cannot do under capture. So calls of a kind that
  // has not been seen run once for real, on temporary buffers.
  void connect(const graph& model, const restored_stage& stage);
  [[nodiscard]] owned_graph build(graph& model, const restored_stage& stage);

 private:
  void run_once(const collective_node& node, const restored_stage& stage);

  process_state& process_;
  std::set<std::tuple<ncclComm_t, collective, std::uint64_t, std::uint32_t, std::uint32_t, std::uint32_t>>
      connected_;
};

}  // namespace medusa
