#include "cli/story.hpp"

#include <algorithm>
#include <cstdlib>
#include <ranges>

namespace medusa::cli {
namespace {

struct listener {
  process_story& story;
  const std::function<void(const std::string&)>& warn;

  void operator()(process_began& began) const { story.began = std::move(began); }
  void operator()(const became_ready&) const { story.ready = true; }
  void operator()(const graphs_withdrawn&) const {
    story.stages.clear();
    story.inputs.clear();
  }
  void operator()(const warning_given& warning) const { warn(warning.message); }

  void operator()(const recording_failed& failure) const {
    if (story.ready) return;
    const bool has_peers = story.began && story.began->world_size > 1;
    fail("{}{}", has_peers ? fmt::format("rank {}: ", story.began->rank) : "", failure.message);
  }

  void operator()(stage_recorded& recorded) const {
    if (story.ready) return warn("stages that end after medusa_ready are not saved");
    if (!story.began) fail("a journal has a stage before its process began");
    story.stages.push_back(std::move(recorded.stage));
    story.inputs.push_back(std::move(recorded.inputs));
    story.placements.insert(story.placements.end(), recorded.placements.begin(), recorded.placements.end());
  }

  // The amount counts for all stages so far. `read_on` passes it on from the last stage to the earlier ones.
  void operator()(const memory_held& held) const {
    if (story.ready || story.stages.empty()) return;
    std::uint64_t& most = story.stages.back().memory.held_later;
    most = std::max(most, held.bytes);
  }

  void operator()(stage_checked& checked) const {
    if (!story.ready) story.checked.push_back(std::move(checked));
  }

  void operator()(state_seen& state) const {
    if (!story.ready) story.state = std::move(state);
  }

  void operator()(const graphs_launched& launched) const {
    std::vector<digest>& list = launched.by_probe ? story.launched_by_probe : story.launched_until_ready;
    list.insert(list.end(), launched.graphs.begin(), launched.graphs.end());
  }

  void operator()(const graph_seen& graph) const { story.graphs[graph.graph] = graph; }
  void operator()(const answer_given& answer) const { story.answers[answer.key] = answer; }
  void operator()(const replays_began&) const { story.has_begun_replays = true; }
  void operator()(const graph_replayed& replay) const { story.replays[replay.graph] = replay; }
  void operator()(stage_changes& changes) const { story.changes.push_back(std::move(changes)); }
  void operator()(cache_noted& cache) const { story.caches.push_back(std::move(cache)); }
  void operator()(stage_objection& objection) const { story.objections.push_back(std::move(objection)); }
  void operator()(const request_served& served) const { story.last_served = served.which; }
  void operator()(const evidence_failed& failure) const {
    story.evidence_failures.push_back(failure.message);
  }
};

}  // namespace

// A journal's name begins with the id of its process.
process_story::process_story(const std::string& path)
    : journal(path), process_id(std::strtol(&path[path.rfind('/') + 1], nullptr, 10)) {}

void process_story::read_on(const std::function<void(const std::string&)>& warn) {
  std::vector<journal_entry> entries;
  try {
    entries = journal.read_new_entries();
  } catch (const error& failure) {
    if (!began || began->world_size == 1) throw;
    fail("rank {}: {}", began->rank, failure.what());
  }
  for (journal_entry& entry : entries) std::visit(listener{*this, warn}, entry);
  std::uint64_t most_held = 0;
  for (stage_entry& stage : std::views::reverse(stages))
    stage.memory.held_later = most_held = std::max(most_held, stage.memory.held_later);
}

bool process_story::only_carries_caches(std::uint32_t stage) const {
  return stages[stage].graphs == 0 && std::ranges::count(caches, stage, &cache_noted::stage) != 0;
}

std::string on_rank(const process_story& story) {
  return story.began->world_size == 1 ? "" : fmt::format(" on rank {}", story.began->rank);
}

}  // namespace medusa::cli
