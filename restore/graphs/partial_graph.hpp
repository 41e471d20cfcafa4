// A graph with NCCL calls, between its stage and its first use.
//
// NCCL's calls must be issued while the program waits in the stage. The graph then has only NCCL's nodes, and
// those that they directly depend on. Its other nodes and edges need no NCCL call, and can be added later on
// any thread.
#pragma once

#include <map>

#include "restore/graphs/nodes.hpp"

namespace medusa {

class partial_graph {
 public:
  // Adds the nodes on which the model's NCCL calls depend. The stage's context must be current.
  partial_graph(graph model, const restored_stage& stage);

  [[nodiscard]] const graph& model() const { return model_; }
  [[nodiscard]] CUgraph handle() const { return built_.graph.get(); }

  // ---- For the NCCL call that is node `number` of the model. Issue the calls in the order of their numbers.

  // Returns the live nodes on which the call must depend.
  [[nodiscard]] std::vector<CUgraphNode> inputs_of_call(std::uint32_t number) const;
  // `ends` are the live nodes for which the call's successors must wait.
  void set_ends_of_call(std::uint32_t number, std::vector<CUgraphNode> ends) {
    call_ends_[number] = std::move(ends);
  }

  // Adds all that is missing, and returns the graph. After a failure, it may be called again.
  [[nodiscard]] CUgraph complete(const restored_stage& stage);

 private:
  void append_ends(std::uint32_t number, std::vector<CUgraphNode>& ends) const;

  graph model_;
  built_graph built_;
  std::multimap<std::uint32_t, std::uint32_t> call_inputs_;  // from each call to the nodes before it
  std::map<std::uint32_t, std::vector<CUgraphNode>> call_ends_;
  bool is_complete_ = false;
};

}  // namespace medusa
