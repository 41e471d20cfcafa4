// Builds graphs with NCCL calls, by issuing the calls again under capture at their places.
// Every rank must do so for the same graphs in the same order, since NCCL may wait for the others.
#pragma once

#include <set>

#include "restore/graphs/nodes.hpp"
#include "runtime/process.hpp"

namespace medusa {

[[nodiscard]] std::set<ncclComm_t> communicators_of(const graph& model, const restored_stage& stage);

// The communicators must be connected for these calls.
[[nodiscard]] owned_graph build_collective_graph(graph& model, const restored_stage& stage,
                                                 process_state& process);

}  // namespace medusa
