#include "restore/ranks/collective_graph.hpp"

#include <algorithm>

#include "restore/ranks/connections.hpp"
#include "support/scope_exit.hpp"

namespace medusa {
namespace {

// The frontier of a stream capture is the set of nodes on which the next captured node will depend.
std::vector<CUgraphNode> capture_frontier(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* data = nullptr;
  std::size_t count = 0;
  MEDUSA_CUDA(cuStreamGetCaptureInfo, stream, &status, nullptr, nullptr, &nodes, &data, &count);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) fail("the capture of an NCCL call was invalidated");
  return {nodes, nodes + count};
}

void move_frontier(CUstream stream, std::vector<CUgraphNode> nodes) {
  std::ranges::sort(nodes);
  nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
  MEDUSA_CUDA(cuStreamUpdateCaptureDependencies, stream, nodes.data(), nullptr, nodes.size(),
              CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

// For each saved node, the live nodes that its successors must wait for. An ordinary node has one, which is
// itself. An NCCL call has the last nodes that NCCL added for it.
using node_ends = std::vector<std::vector<CUgraphNode>>;

// Issues each NCCL call so that it depends on its predecessors, and fills in its entry of `ends`.
void issue_in_place(const graph& model, const restored_stage& stage, CUstream stream, node_ends& ends) {
  std::vector<std::vector<std::uint32_t>> inputs(model.nodes.size());
  for (const edge& one : model.edges) inputs[one.to].push_back(one.from);
  std::vector<CUgraphNode> all_ends;
  for (std::size_t i = 0; i < model.nodes.size(); ++i) {
    const auto* node = std::get_if<collective_node>(&model.nodes[i]);
    if (node == nullptr) continue;
    std::vector<CUgraphNode> before;
    for (const std::uint32_t input : inputs[i])
      before.insert(before.end(), ends[input].begin(), ends[input].end());
    move_frontier(stream, before);
    issue_collectives(live_calls(*node, stage), stream);
    ends[i] = capture_frontier(stream);
    all_ends.insert(all_ends.end(), ends[i].begin(), ends[i].end());
  }
  move_frontier(stream, all_ends);  // a stream capture cannot end with unjoined work
}

}  // namespace

std::set<ncclComm_t> communicators_of(const graph& model, const restored_stage& stage) {
  std::set<ncclComm_t> used;
  for (const node& any : model.nodes) {
    if (const auto* node = std::get_if<collective_node>(&any)) {
      for (const collective_call& call : node->calls) used.insert(stage.communicators[call.communicator]);
    }
  }
  return used;
}

owned_graph build_collective_graph(graph& model, const restored_stage& stage, process_state& process) {
  built_graph built = add_nodes(model, stage);
  node_ends ends;
  for (CUgraphNode handle : built.nodes)
    ends.push_back(handle != nullptr ? std::vector{handle} : std::vector<CUgraphNode>());

  // NCCL keeps state for each stream capture, so all the calls of a graph must be in the same one.
  CUstream stream = process.devices.stream(stage.record.device);
  check_status("cuStreamBeginCaptureToGraph", process.captures.open(stream, [&] {
    return MEDUSA_TRY(cuStreamBeginCaptureToGraph, stream, built.graph.get(), nullptr, nullptr, 0,
                      CU_STREAM_CAPTURE_MODE_RELAXED);
  }));
  {
    CUgraph captured = nullptr;
    const scope_exit closed([&] { process.captures.close(stream); });
    scope_exit abandon([&] { MEDUSA_TRY(cuStreamEndCapture, stream, &captured); });
    issue_in_place(model, stage, stream, ends);
    MEDUSA_CUDA(cuStreamEndCapture, stream, &captured);
    abandon.dismiss();
  }

  std::vector<live_edge> edges;
  std::set<std::pair<CUgraphNode, CUgraphNode>> joined;
  for (const edge& one : model.edges) {
    CUgraphNode to = built.nodes[one.to];
    for (CUgraphNode from : ends[one.from]) {
      if (to != nullptr && joined.emplace(from, to).second) edges.push_back({from, to, one});
    }
  }
  add_edges(built.graph.get(), edges);
  return std::move(built.graph);
}

}  // namespace medusa
