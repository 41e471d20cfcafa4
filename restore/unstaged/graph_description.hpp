// A description of a graph, as bytes: all that the driver tells about it and that instantiating it could
// depend on.
//
// The program gets a prepared executable graph only if its own graph has the same description as the graph
// that the prepared one was instantiated from. Both are read from the driver, and name kernels by this
// process's handles. So the archive need not be trusted: a stale one only prepares graphs that nobody asks
// for.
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
  // Digests of growing prefixes of the two strings. Two graphs that share a step are equal up to that point.
  std::vector<digest> steps;
  digest whole;  // the last step, or zero if the description stops short

  std::vector<CUgraphNode> nodes;      // with those of child graphs
  std::vector<CUgraphNode> transfers;  // the copies and fills among them
  bool has_children = false;

  // The outline says only which nodes share an event, since an executable graph can be given others.
  struct event_use {
    std::size_t node = 0;
    bool waits = false;
    CUevent event = nullptr;
  };
  std::vector<event_use> events;
};

// Describes the graph as it would be instantiated in the current context. It reads the cheapest parts first,
// and stops at the first step that `is_wanted` rejects. Throws for a kind of node that is never prepared.
[[nodiscard]] graph_description describe_graph(CUgraph graph, std::uint64_t flags,
                                               const std::function<bool(const digest&)>& is_wanted);

}  // namespace medusa
