#include "restore/collective_graph.hpp"

#include <algorithm>
#include <array>

#include "support/scope_exit.hpp"

namespace medusa {
namespace {

std::vector<live_collective> live_calls(const collective_node& node, const restored_stage& stage) {
  std::vector<live_collective> calls;
  calls.reserve(node.calls.size());
  for (const collective_call& call : node.calls) {
    calls.push_back({call, stage.communicators[call.communicator], stage.address(call.send),
                     stage.address(call.receive)});
  }
  return calls;
}

// Enough for either side of the call.
std::uint64_t buffer_size(const collective_call& call, const restored_stage& stage) {
  constexpr std::array<std::uint64_t, 12> element_sizes{1, 1, 4, 4, 8, 8,
                                                        2, 4, 8, 2, 1, 1};  // by ncclDataType_t
  const std::uint64_t element = call.data_type < element_sizes.size() ? element_sizes[call.data_type] : 8;
  const bool is_per_rank = call.operation >= collective::all_gather && call.operation <= collective::scatter;
  return round_up(std::max<std::uint64_t>(call.count, 1) * element *
                      (is_per_rank ? stage.record.communicators[call.communicator].size : 1),
                  512);
}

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

// The nodes that stand for the end of each of the model's nodes, once NCCL has added its own.
using node_ends = std::vector<std::vector<CUgraphNode>>;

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
  move_frontier(stream, all_ends);  // a capture cannot end with work that is not joined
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

void collective_builder::connect(const graph& model, const restored_stage& stage) {
  for (const node& any : model.nodes) {
    const auto* node = std::get_if<collective_node>(&any);
    if (node == nullptr || node->calls.empty()) continue;
    // Ranks must agree on what is skipped, and only a lone collective looks the same to them all.
    const collective_call& call = node->calls.front();
    const bool is_symmetric = node->calls.size() == 1 && call.operation != collective::send &&
                              call.operation != collective::receive;
    if (is_symmetric && !connected_
                             .emplace(stage.communicators[call.communicator], call.operation, call.count,
                                      call.data_type, call.reduction, call.peer)
                             .second) {
      continue;
    }
    run_once(*node, stage);
  }
}

void collective_builder::run_once(const collective_node& node, const restored_stage& stage) {
  const context_scope scope(process_.devices.context(node.device));
  std::uint64_t total = 0;
  for (const collective_call& call : node.calls) total += 2 * buffer_size(call, stage);
  CUdeviceptr buffers = 0;
  MEDUSA_CUDA(cuMemAlloc, &buffers, total);
  const scope_exit release([&] { MEDUSA_CLEAN(cuMemFree, buffers); });

  CUstream stream = process_.devices.stream(node.device);
  MEDUSA_CUDA(cuMemsetD8Async, buffers, 0, total, stream);
  std::vector<live_collective> calls = live_calls(node, stage);
  std::uint64_t next = buffers;
  for (live_collective& live : calls) {
    live.send = std::exchange(next, next + buffer_size(live.call, stage));
    live.receive = std::exchange(next, next + buffer_size(live.call, stage));
  }
  issue_collectives(calls, stream);
  MEDUSA_CUDA(cuStreamSynchronize, stream);
}

owned_graph collective_builder::build(graph& model, const restored_stage& stage) {
  built_graph built = add_nodes(model, stage);
  node_ends ends;
  for (CUgraphNode handle : built.nodes)
    ends.push_back(handle != nullptr ? std::vector{handle} : std::vector<CUgraphNode>());

  // NCCL keys its state by capture, so the whole graph takes one.
  CUstream stream = process_.devices.stream(stage.record.device);
  check_status("cuStreamBeginCaptureToGraph", process_.captures.open(stream, [&] {
    return MEDUSA_TRY(cuStreamBeginCaptureToGraph, stream, built.graph.get(), nullptr, nullptr, 0,
                      CU_STREAM_CAPTURE_MODE_RELAXED);
  }));
  {
    CUgraph captured = nullptr;
    const scope_exit closed([&] { process_.captures.close(stream); });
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
