// Makes a CUgraph from the archive's model. Collective nodes are left to restore/ranks/collective_graph.hpp.
#pragma once

#include "restore/archive/restored_stage.hpp"

namespace medusa {

// Converts saved kernel nodes to the driver's structure, and owns the list of arguments that it points to.
class kernel_parameter_buffer {
 public:
  // Patches the node's arguments in place. The result is valid until the next call, while the node lives.
  [[nodiscard]] CUDA_KERNEL_NODE_PARAMS parameters_of(kernel_node& node, const restored_stage& stage);

 private:
  std::vector<void*> pointers_;
  std::size_t size_ = 0;
};

[[nodiscard]] CUDA_MEMCPY3D copy_parameters(const copy_node& node, const restored_stage& stage);

struct built_graph {
  owned_graph graph;
  std::vector<CUgraphNode> nodes;  // as in the model; null for a collective
};

[[nodiscard]] built_graph empty_graph_for(const graph& model);
// Adds those of the model's nodes with these numbers that the graph lacks, and no edges. This function and
// the next three may patch the model's kernel arguments in place.
void add_missing_nodes(built_graph& built, graph& model, const restored_stage& stage,
                       const std::vector<std::uint32_t>& numbers);
// `add_nodes` adds no edges either, and `build_graph` does.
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
