#include "evidence/graph_witness.hpp"

#include <algorithm>

#include "support/scope_exit.hpp"

namespace medusa {

graph_witness::followed_graph& graph_witness::follow(CUgraph graph, const graph_entry& entry,
                                                     const stage_record& stage) {
  const std::lock_guard lock(mutex_);
  std::optional<graph_reading> reading;
  try {
    reading = read_back(graph, entry, stage, globals_.current(), process_.memory.addresses());
    journal_.append(graph_seen{digest_of(entry.key), reading->exact, reading->portable});
  } catch (const driver_error&) {  // NOLINT(bugprone-empty-catch): the graph then counts as not read back
  }
  followed_graph& added = graphs_.emplace_back();
  added.key = entry.key;
  // By the time of a replay, the program may have destroyed an event, or may be about to record it.
  added.can_run_alone = reading && !entry.has_collectives && !reading->has_events;
  added.reading = std::move(reading).value_or(graph_reading());
  added.flags = entry.instantiate_flags;
  return added;
}

void graph_witness::note_put(CUgraph graph, const graph_entry& entry, const stage_record& stage) {
  const context_scope scope(process_.devices.context(stage.device));
  followed_graph& added = follow(graph, entry, stage);
  CUgraph copy = nullptr;
  if (added.can_run_alone && MEDUSA_TRY(cuGraphClone, &copy, graph) == CUDA_SUCCESS) added.copy.reset(copy);
}

CUgraphExec graph_witness::instantiate(CUgraph graph, const graph_entry& entry, const stage_record& stage,
                                       const std::function<CUgraphExec()>& real) {
  followed_graph& added = follow(graph, entry, stage);
  // A graph that kernels may launch can have no host node.
  if ((entry.instantiate_flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) != 0) return real();
  const CUDA_HOST_NODE_PARAMS mark{[](void* flag) { *static_cast<std::atomic<bool>*>(flag) = true; },
                                   &added.was_launched};
  CUgraphNode node = nullptr;
  MEDUSA_CUDA(cuGraphAddHostNode, &node, graph, nullptr, 0, &mark);
  const scope_exit remove([&] { MEDUSA_CLEAN(cuGraphDestroyNode, node); });
  return real();
}

void graph_witness::end_stage(const stage_record* stage) {
  const std::lock_guard lock(mutex_);
  if (first_of_stage_ == graphs_.size()) return;
  std::vector<const graph_reading*> readings;
  for (std::size_t i = first_of_stage_; i < graphs_.size(); ++i) readings.push_back(&graphs_[i].reading);
  std::shared_ptr<const stage_reach> reach;
  if (auto found = stage != nullptr ? reach_of(process_, *stage, readings) : std::nullopt)
    reach = std::make_shared<const stage_reach>(std::move(*found));
  for (; first_of_stage_ < graphs_.size(); ++first_of_stage_) {
    followed_graph& one = graphs_[first_of_stage_];
    if (reach && one.can_run_alone) {
      one.stage = reach;
    } else {
      one.copy.reset();
      one.reading = {};
    }
  }
}

std::vector<digest> graph_witness::take_launched() {
  const std::lock_guard lock(mutex_);
  std::vector<digest> launched;
  for (followed_graph& one : graphs_) {
    if (one.was_launched.exchange(false)) launched.push_back(digest_of(one.key));
  }
  return launched;
}

// The result is sorted by key, since a restore may have built the graphs in another order than the program
// made them.
std::vector<graph_witness::followed_graph*> graph_witness::replayable() {
  const std::lock_guard lock(mutex_);
  std::vector<followed_graph*> found;
  const stage_reach* stage = nullptr;  // the graphs of one stage are neighbours
  bool stage_is_intact = false;
  for (followed_graph& one : graphs_) {
    if (!one.stage) continue;
    if (std::exchange(stage, one.stage.get()) != one.stage.get())
      stage_is_intact = is_intact(process_, *stage);
    if (stage_is_intact && is_intact(process_, one.reading)) found.push_back(&one);
  }
  std::ranges::sort(found, {}, &followed_graph::key);
  return found;
}

void graph_witness::replay_copies() {
  const std::vector<followed_graph*> graphs = replayable();
  if (graphs.empty()) return;
  process_.settle();
  const memory_survey survey(process_, globals_);
  journal_.append(replays_began{});
  for (followed_graph* one : graphs) {
    const context_scope scope(process_.devices.context(one->stage->device));
    const owned_graph copy = std::move(one->copy);
    CUgraphExec exec = nullptr;
    const std::uint64_t flags = one->flags & ~std::uint64_t{CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD};
    if (!copy || MEDUSA_TRY(cuGraphInstantiateWithFlags, &exec, copy.get(), flags) != CUDA_SUCCESS) continue;
    const scope_exit destroy([&] { destroy_executable(exec); });
    graph_replayed result;
    try {
      result = replay(process_, survey, *one->stage, one->reading, exec);
    } catch (const error&) {
      return;  // the graph needs inputs that only a request gives it, so it counts as not reached
    }
    result.graph = digest_of(one->key);
    journal_.append(result);
  }
}

void graph_witness::replay_restored(const std::vector<digest>& wanted,
                                    const std::function<CUgraphExec(const std::string&)>& exec_of) {
  if (wanted.empty()) return;
  process_.settle();
  const memory_survey survey(process_, globals_);
  const std::set<digest> keys(wanted.begin(), wanted.end());
  journal_.append(replays_began{});
  for (followed_graph* one : replayable()) {
    const digest name = digest_of(one->key);
    CUgraphExec exec = keys.contains(name) ? exec_of(one->key) : nullptr;
    if (exec == nullptr) continue;
    graph_replayed result;
    try {
      result = replay(process_, survey, *one->stage, one->reading, exec);
    } catch (const error&) {
      return journal_.append(graph_replayed{name});  // an entry with no outputs stands for a fault
    }
    result.graph = name;
    journal_.append(result);
  }
}

}  // namespace medusa
