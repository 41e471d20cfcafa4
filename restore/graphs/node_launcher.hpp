// Runs a saved graph without an executable graph, for the rare case that the driver refuses to build one.
#pragma once

#include "restore/archive/restored_stage.hpp"
#include "runtime/memory/memory.hpp"

namespace medusa {

// Issues the graph's nodes into `stream` one after another, in an order that satisfies its edges. This
// computes what the graph does, needs no device memory, and costs the host a driver call for each node.
//
// The graph must have no NCCL calls. The stage's context must be current. It may patch the model in place.
void launch_nodes(graph& model, const restored_stage& stage, device_table& devices, memory_manager& memory,
                  CUstream stream);

}  // namespace medusa
