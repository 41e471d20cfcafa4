// Puts NCCL's nodes into graphs. NCCL's own nodes point at state of the process that made them, so they
// cannot be saved. The saved calls are issued again instead, under stream capture, at their places in the
// graph. Every rank must do this for the same graphs in the same order, since NCCL may wait for the other
// ranks.
#pragma once

#include "restore/graphs/executable_graphs.hpp"
#include "runtime/process.hpp"

namespace medusa {

// Throws a `miss` unless the buffers of the graphs' calls are registered with NCCL as they were at capture. A
// stage that registers what it finds unregistered must not be skipped because the capture never saw it do so.
void check_registrations(const std::vector<graph>& models, const restored_stage& stage);

// NCCL must have made the connections that these calls need: see connections.hpp.
[[nodiscard]] collective_graph issue_calls(graph model, const restored_stage& stage, process_state& process);

}  // namespace medusa
