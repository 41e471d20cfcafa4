// All that the driver tells of a graph and that instantiating it could depend on, as bytes.
//
// The program gets a prepared executable graph only if its own graph has the description of the one that
// this was instantiated from. Both are read from the driver, and name kernels by this process's handles.
// So nothing in the archive has to be believed: a stale one only prepares graphs that nobody asks for.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "runtime/driver/driver.hpp"
#include "support/digest.hpp"

namespace medusa {

struct graph_description {
  // The context and flags; node types, kernels, shapes and sizes; then edges; then the nodes' attributes.
  std::string outline;
  // Arguments with their padding, and the operands of copies and fills.
  std::string contents;
  // Digests of ever more of both. Graphs that have one in common are alike up to there.
  std::vector<digest> steps;
  digest whole;  // the last step, or zero if the description stops short

  std::vector<CUgraphNode> nodes;  // with those of child graphs
  bool has_children = false;

  // The outline says only which nodes share an event, since an executable graph can be given others.
  struct event_use {
    std::size_t node = 0;
    bool waits = false;
    CUevent event = nullptr;
  };
  std::vector<event_use> events;
};

// For instantiating in the current context. Throws for a kind of node that no prepared graph has.
// The cheapest parts come first, and it stops short at the first step that is not wanted.
[[nodiscard]] graph_description describe_graph(CUgraph graph, std::uint64_t flags,
                                               const std::function<bool(const digest&)>& is_wanted);

}  // namespace medusa
