// Makes a CUgraph from the archive's model. Collective nodes are left to collective_graph.hpp.
#pragma once

#include "restore/archive/restored_stage.hpp"

namespace medusa {

struct built_graph {
  owned_graph graph;
  std::vector<CUgraphNode> nodes;  // as in the model; null for a collective
};

// `add_nodes` adds no edges, and `build_graph` does. Both may patch the model's kernel arguments in place.
[[nodiscard]] built_graph add_nodes(graph& model, const restored_stage& stage);
[[nodiscard]] built_graph build_graph(graph& model, const restored_stage& stage);
// Gives a graph the parameters of another model of the same shape. The graph must have no child graphs.
void rewrite_graph(const built_graph& built, graph& model, const restored_stage& stage);

struct live_edge {
  CUgraphNode from = nullptr;
  CUgraphNode to = nullptr;
  edge saved;
};

void add_edges(CUgraph graph, const std::vector<live_edge>& edges);

}  // namespace medusa
