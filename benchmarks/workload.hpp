#pragma once

#include <compare>

namespace medusa::bench {

// Neighbouring graphs share a topology, as neighbouring batch sizes do.
struct workload {
  int graphs = 0;
  int nodes = 0;  // in a graph, on average
  int topologies = 0;
  bool stage_each = false;  // each graph is one piece of the model, in a stage of its own

  auto operator<=>(const workload&) const = default;
  [[nodiscard]] int topology_of(int graph) const { return graph * topologies / graphs; }
  [[nodiscard]] int nodes_of(int graph) const { return nodes + topology_of(graph) - topologies / 2; }
};

}  // namespace medusa::bench
