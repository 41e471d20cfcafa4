#include "runtime/graphs/node_contexts.hpp"

#include <vector>

namespace medusa {

void node_context_table::note_added(CUgraph graph, CUgraphNode node, CUcontext context) {
  forget(node);  // the handle may have belonged to the graph of a failed capture, which is destroyed unseen
  const std::lock_guard lock(mutex_);
  nodes_[node] = {graph, context};
  by_graph_[graph].insert(node);
  ever_used_.insert(context);
}

// The new node is what the stream's next captured work would depend on.
void node_context_table::note_captured(CUstream stream) {
  if (stream == CU_STREAM_LEGACY) return;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  const CUgraphNode* last = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  CUcontext context = nullptr;
  if (MEDUSA_TRY(cuStreamGetCaptureInfo, stream, &status, nullptr, &graph, &last, &edges, &count) !=
          CUDA_SUCCESS ||
      status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
    return;
  const std::vector<CUgraphNode> added(last, last + count);  // the next call on the stream invalidates `last`
  if (MEDUSA_TRY(cuStreamGetCtx, stream, &context) != CUDA_SUCCESS) return;
  for (CUgraphNode node : added) note_added(graph, node, context);
}

void node_context_table::note_changed(CUgraphNode node, CUcontext context) {
  const std::lock_guard lock(mutex_);
  if (const auto found = nodes_.find(node); found != nodes_.end()) found->second.context = context;
  ever_used_.insert(context);
}

void node_context_table::note_cloned(CUgraph clone, CUgraph graph) {
  std::unique_lock lock(mutex_);
  const auto found = by_graph_.find(graph);
  if (found == by_graph_.end()) return;
  const std::vector<CUgraphNode> originals(found->second.begin(), found->second.end());
  lock.unlock();
  for (CUgraphNode node : originals) {
    if (CUgraphNode copy = nullptr; MEDUSA_TRY(cuGraphNodeFindInClone, &copy, node, clone) == CUDA_SUCCESS)
      note_added(clone, copy, find(node));
  }
}

void node_context_table::forget(CUgraph graph) {
  const std::lock_guard lock(mutex_);
  const auto gone = by_graph_.extract(graph);
  if (gone.empty()) return;
  for (CUgraphNode node : gone.mapped()) nodes_.erase(node);
}

void node_context_table::forget(CUgraphNode node) {
  const std::lock_guard lock(mutex_);
  if (const auto gone = nodes_.extract(node)) by_graph_[gone.mapped().graph].erase(node);
}

CUcontext node_context_table::find_locked(CUgraphNode node) const {
  if (const auto found = nodes_.find(node); found != nodes_.end()) return found->second.context;
  return ever_used_.size() == 1 ? *ever_used_.begin() : nullptr;
}

CUcontext node_context_table::find(CUgraphNode node) const {
  const std::lock_guard lock(mutex_);
  return find_locked(node);
}

bool node_context_table::may_run_elsewhere(CUgraphNode node, CUcontext context) const {
  const std::lock_guard lock(mutex_);
  return !ever_used_.empty() && find_locked(node) != context;
}

}  // namespace medusa
