// Graphs, their nodes and edges, and user objects.
#pragma once

#include "emulator/driver/work.hpp"

namespace medusa::emulator {

struct node;

struct edge {
  node* other = nullptr;
  CUgraphEdgeData data{};
};

[[nodiscard]] bool is_plain(const CUgraphEdgeData& data);

struct node : object_of<object_kind::node, CUgraphNode> {
  // Fails if the node is of another type.
  template <class Work>
  [[nodiscard]] const Work& as(CUgraphNodeType type = Work::static_type) const {
    require(content->type == type, "the node is of another type");
    return static_cast<const Work&>(*content);
  }

  void on_retire() override;

  // What MEDUSA_EMULATOR_MISBEHAVE does to this node.
  [[nodiscard]] bool is_dropped() const;  // it never runs
  [[nodiscard]] bool is_lost() const;     // it is also in no list of nodes or edges

  graph* home = nullptr;
  std::size_t position = 0;  // in home->nodes
  shared_work content;
  std::vector<edge> dependencies;
  std::vector<edge> dependents;
  CUgraphNode original = nullptr;  // the node that this is a clone of
};

// One reference to a user object.
using user_reference = std::shared_ptr<const CUuserObject>;

struct graph : object_of<object_kind::graph, CUgraph> {
  node& add(shared_work content, const CUgraphNode* dependencies, const CUgraphEdgeData* edges,
            std::size_t count);
  [[nodiscard]] node& member(CUgraphNode handle) const;
  [[nodiscard]] bool has(CUgraphNodeType type) const;
  [[nodiscard]] bool has_memory_nodes() const {
    return has(CU_GRAPH_NODE_TYPE_MEM_ALLOC) || has(CU_GRAPH_NODE_TYPE_MEM_FREE);
  }
  [[nodiscard]] std::shared_ptr<graph> clone() const;
  void on_retire() override;

  std::vector<node*> nodes;  // in the order of creation, with null for a destroyed one
  std::array<std::size_t, CU_GRAPH_NODE_TYPE_CONDITIONAL + 1> counts{};  // of each type
  std::vector<user_reference> user_objects;
  bool being_captured = false;
  CUgraphExec last_exec = nullptr;
  CUgraphNode last_added_kernel = nullptr;  // by cuGraphAddKernelNode, and so never by a capture
};

// Graph calls report a bad handle as an invalid value.
[[nodiscard]] inline std::shared_ptr<graph> find_graph(CUgraph handle) {
  return find<graph>(handle, CUDA_ERROR_INVALID_VALUE);
}
[[nodiscard]] inline std::shared_ptr<node> find_node(CUgraphNode handle) {
  return find<node>(handle, CUDA_ERROR_INVALID_VALUE);
}

// A child graph node's work, with a clone of the graph.
[[nodiscard]] shared_work make_child(const graph& original);

// The work of any type of node in `home`. Fills in the parameters' outputs.
[[nodiscard]] shared_work make_node(CUgraphNodeParams& from, CUgraph home, const kernel_work* replaced);

// A kernel node's work. It keeps the attributes of the work that it replaces, if any.
[[nodiscard]] shared_work make_kernel_node(const CUDA_KERNEL_NODE_PARAMS& parameters,
                                           const kernel_work* replaced);

}  // namespace medusa::emulator
