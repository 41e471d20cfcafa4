#include "capture/collective_log.hpp"

#include <unordered_set>

#include "capture/observations.hpp"
#include "runtime/graphs/live_nodes.hpp"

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
  if (graph != nullptr) earlier_nodes_ = live::nodes_of(graph);
  if (!target_ && graph != nullptr) MEDUSA_CUDA(cuStreamGetCtx, stream, &open_.context);
  target_ = graph;
  open_.calls.push_back(call);
}

void collective_log::expect_group_end() {
  if (depth_ == 1 && target_.value_or(nullptr) != nullptr) earlier_nodes_ = live::nodes_of(*target_);
}

std::vector<CUgraphNode> collective_log::take_new_nodes() {
  const std::optional<std::vector<CUgraphNode>> before = std::exchange(earlier_nodes_, std::nullopt);
  if (!before || !target_) return {};
  std::vector<CUgraphNode> nodes = live::nodes_of(*target_);
  if (nodes.size() == before->size()) return {};
  const std::unordered_set<CUgraphNode> earlier(before->begin(), before->end());
  std::erase_if(nodes, [&](CUgraphNode node) { return earlier.contains(node); });
  return nodes;
}

bool collective_log::leave_group() {
  if (depth_ == 0) return false;
  std::vector<CUgraphNode> nodes = take_new_nodes();
  CUgraph graph = target_.value_or(nullptr);
  if (--depth_ != 0) {
    // On a communicator with one rank NCCL does not wait for the group's end, so the call stands alone.
    if (nodes.empty()) return false;
    groups_[graph].push_back({{open_.calls.back()}, open_.context, std::move(nodes)});
    open_.calls.pop_back();
    return false;
  }
  collective_group closed = std::exchange(open_, {});
  target_.reset();
  closed.nodes = std::move(nodes);
  if (!closed.nodes.empty()) groups_[graph].push_back(std::move(closed));
  return graph != nullptr;
}

std::vector<collective_group> collective_log::groups_in(CUgraph graph) const {
  const auto found = groups_.find(graph);
  return found == groups_.end() ? std::vector<collective_group>() : found->second;
}

}  // namespace medusa
