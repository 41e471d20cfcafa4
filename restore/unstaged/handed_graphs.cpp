#include "restore/unstaged/handed_graphs.hpp"

#include <algorithm>

namespace medusa {

void handed_graphs::add(const prepared_graph& prepared, CUgraph graph, std::vector<CUgraphNode> nodes) {
  const std::lock_guard lock(mutex_);
  handed_[prepared.exec] = {graph, prepared.source, std::move(nodes), prepared.description.nodes};
  has_handed_any_ = true;
}

// A node that is not the graph's goes to the driver as it is, and gets the driver's error.
CUresult handed_graphs::with_node(CUgraphExec exec, CUgraphNode node,
                                  const std::function<CUresult(CUgraphNode)>& call) {
  if (!has_handed_any_ || node == nullptr) return call(node);
  std::shared_ptr<source_graph> source;
  std::unique_lock lock(mutex_);
  if (const auto found = handed_.find(exec); found != handed_.end()) {
    handed& one = found->second;
    const bool is_first = one.places.empty();
    for (std::size_t i = 0; is_first && i < one.theirs.size(); ++i) one.places[one.theirs[i]] = i;
    if (const auto place = one.places.find(node); place != one.places.end()) {
      node = one.ours[place->second];
      source = one.source;
    }
  }
  lock.unlock();
  if (!source) return call(node);
  const std::lock_guard unchanged(source->mutex);
  return call(node);
}

CUresult handed_graphs::destroying(CUgraphExec exec, const std::function<CUresult()>& call) {
  if (!has_handed_any_) return call();
  std::unique_lock lock(mutex_);
  auto removed = handed_.extract(exec);
  lock.unlock();
  const CUresult status = call();
  if (status == CUDA_SUCCESS) return status;
  lock.lock();
  handed_.insert(std::move(removed));
  return status;
}

void handed_graphs::forget(CUgraphExec exec) {
  if (!has_handed_any_) return;
  const std::lock_guard lock(mutex_);
  handed_.erase(exec);
}

// Once its graph is destroyed, the program has no node left that would need translating.
void handed_graphs::forget(CUgraph graph) {
  if (!has_handed_any_ && !has_seen_user_object_) return;
  const std::lock_guard lock(mutex_);
  with_user_objects_.erase(graph);
  std::erase_if(handed_, [&](const auto& one) { return one.second.graph == graph; });
}

void handed_graphs::forget(CUgraphNode node) {
  if (!has_handed_any_) return;
  const std::lock_guard lock(mutex_);
  for (auto& [exec, one] : handed_) {
    std::ranges::replace(one.theirs, node, nullptr);
    one.places.erase(node);
  }
}

void handed_graphs::note_user_object(CUgraph graph) {
  const std::lock_guard lock(mutex_);
  with_user_objects_.insert(graph);
  has_seen_user_object_ = true;
}

void handed_graphs::note_clone(CUgraph clone) {
  if (has_seen_user_object_) note_user_object(clone);
}

bool handed_graphs::may_have_user_objects(CUgraph graph, bool has_children) const {
  if (!has_seen_user_object_) return false;
  const std::lock_guard lock(mutex_);
  return has_children || with_user_objects_.contains(graph);
}

}  // namespace medusa
