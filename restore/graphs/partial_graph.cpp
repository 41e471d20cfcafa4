#include "restore/graphs/partial_graph.hpp"

#include <numeric>
#include <set>

namespace medusa {

partial_graph::partial_graph(graph model, const restored_stage& stage)
    : model_(std::move(model)), built_(empty_graph_for(model_)) {
  std::vector<std::uint32_t> inputs;
  for (const edge& one : model_.edges) {
    if (!std::holds_alternative<collective_node>(model_.nodes[one.to])) continue;
    call_inputs_.emplace(one.to, one.from);
    inputs.push_back(one.from);
  }
  add_missing_nodes(built_, model_, stage, inputs);
}

void partial_graph::append_ends(std::uint32_t number, std::vector<CUgraphNode>& ends) const {
  if (built_.nodes[number] != nullptr) return ends.push_back(built_.nodes[number]);
  if (const auto call = call_ends_.find(number); call != call_ends_.end())
    ends.insert(ends.end(), call->second.begin(), call->second.end());
}

std::vector<CUgraphNode> partial_graph::inputs_of_call(std::uint32_t number) const {
  std::vector<CUgraphNode> inputs;
  for (auto [input, end] = call_inputs_.equal_range(number); input != end; ++input)
    append_ends(input->second, inputs);
  return inputs;
}

CUgraph partial_graph::complete(const restored_stage& stage) {
  if (is_complete_) return handle();
  std::vector<std::uint32_t> all(model_.nodes.size());
  std::iota(all.begin(), all.end(), 0);
  add_missing_nodes(built_, model_, stage, all);

  std::vector<live_edge> edges;
  std::set<std::pair<CUgraphNode, CUgraphNode>> joined;  // a call that adds no node ends in its inputs
  std::vector<CUgraphNode> ends;
  for (const edge& one : model_.edges) {
    CUgraphNode to = built_.nodes[one.to];
    if (to == nullptr) continue;  // NCCL has added the edges into its own nodes
    ends.clear();
    append_ends(one.from, ends);
    for (CUgraphNode from : ends) {
      if (joined.emplace(from, to).second) edges.push_back({from, to, one});
    }
  }
  add_edges(handle(), edges);
  is_complete_ = true;
  return handle();
}

}  // namespace medusa
