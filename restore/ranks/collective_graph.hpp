// Builds graphs with NCCL calls. NCCL's own nodes point at state of the process that made them, so they
// cannot be saved. The saved calls are issued again instead, under stream capture, at their places in the
// graph. Every rank must do this for the same graphs in the same order, since NCCL may wait for the other
// ranks.
#pragma once

#include <set>

#include "restore/graphs/nodes.hpp"
#include "runtime/process.hpp"

namespace medusa {

[[nodiscard]] std::set<ncclComm_t> communicators_of(const graph& model, const restored_stage& stage);

// NCCL must have made the connections that these calls need: see connections.hpp.
[[nodiscard]] owned_graph build_collective_graph(graph& model, const restored_stage& stage,
                                                 process_state& process);

}  // namespace medusa
