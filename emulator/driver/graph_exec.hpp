// An executable graph: the work of a graph's nodes, in the order that a launch runs it.
#pragma once

#include "emulator/driver/graph.hpp"
#include "emulator/driver/physical_memory.hpp"
#include "emulator/driver/stream.hpp"

namespace medusa::emulator {

struct step {
  CUgraphNode source = nullptr;
  shared_work content;
  bool enabled = true;
  bool dropped = false;  // by MEDUSA_EMULATOR_MISBEHAVE, which no getter shows
};

// What an update cannot change about a node. A graph's nodes follow an entry that has their number.
struct node_shape {
  CUgraphNode source = nullptr;
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  std::uint64_t edges = 0;
};

// Where a child graph starts in a snapshot.
struct child_span {
  CUgraphNode source = nullptr;
  std::size_t first_step = 0;
  std::size_t first_shape = 0;
};

// Shared with the launches that are still queued.
struct snapshot {
  std::vector<step> steps;  // child graphs are flattened into it
  std::vector<node_shape> shape;
  std::vector<child_span> children;
  std::vector<user_reference> user_objects;
  bool needs_preparation = false;  // it has event or memory nodes
};

struct graph_exec : object_of<object_kind::exec, CUgraphExec> {
  std::shared_ptr<snapshot> contents;
  std::uint64_t flags = 0;
  memory_charge charge;
  shared_milestone last_launch;
};

[[nodiscard]] inline std::shared_ptr<graph_exec> find_exec(CUgraphExec handle) {
  return find<graph_exec>(handle, CUDA_ERROR_INVALID_VALUE);
}

void flatten(const graph& source, snapshot& into);

}  // namespace medusa::emulator
