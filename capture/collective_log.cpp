#include "capture/collective_log.hpp"

#include "capture/observations.hpp"
#include "runtime/live_nodes.hpp"

namespace medusa {
namespace {

CUgraph capturing_graph(CUstream stream) {
  if (stream == nullptr || stream == CU_STREAM_LEGACY) return nullptr;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  MEDUSA_CUDA(cuStreamGetCaptureInfo, stream, &status, nullptr, &graph, nullptr, nullptr, nullptr);
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? graph : nullptr;
}

}  // namespace

void collective_log::add_call(const live_collective& call, CUstream stream) {
  CUgraph graph = capturing_graph(stream);
  if (target_.value_or(graph) != graph) fail<unsaveable>("an NCCL group has calls in more than one capture");
  if (!target_ && graph != nullptr) {
    const std::vector<CUgraphNode> nodes = live::nodes_of(graph);
    earlier_nodes_ = {nodes.begin(), nodes.end()};
    MEDUSA_CUDA(cuStreamGetCtx, stream, &open_.context);
  }
  target_ = graph;
  open_.calls.push_back(call);
}

bool collective_log::leave_group() {
  if (depth_ == 0) return false;
  if (--depth_ != 0) return false;
  collective_group closed = std::exchange(open_, {});
  CUgraph graph = std::exchange(target_, std::nullopt).value_or(nullptr);
  if (graph == nullptr) return false;
  closed.nodes = live::nodes_of(graph);
  std::erase_if(closed.nodes, [&](CUgraphNode node) { return earlier_nodes_.contains(node); });
  if (!closed.nodes.empty()) groups_[graph].push_back(std::move(closed));
  return true;
}

std::vector<collective_group> collective_log::groups_in(CUgraph graph) const {
  const auto found = groups_.find(graph);
  return found == groups_.end() ? std::vector<collective_group>() : found->second;
}

}  // namespace medusa
