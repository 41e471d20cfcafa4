// What one process has told of a start, through its journal.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "serialization/journal_reader.hpp"

namespace medusa::cli {

// Stages count up to the moment that the process became ready. What it does after that races with being
// stopped.
struct process_story {
  explicit process_story(const std::string& path);

  // Takes in the journal's new entries. Throws if the process could not record.
  void read_on(const std::function<void(const std::string&)>& warn);
  // Such a stage stays saved when all others must run.
  [[nodiscard]] bool only_carries_caches(std::uint32_t stage) const;

  journal_reader journal;
  long process_id = 0;
  std::optional<process_began> began;
  std::vector<stage_entry> stages;
  std::vector<std::vector<input_seen>> inputs;  // for each of `stages`
  std::vector<placement> placements;
  std::vector<stage_checked> checked;
  std::vector<cache_noted> caches;
  std::vector<stage_objection> objections;
  bool ready = false;

  // The evidence. Graphs are named by the digests of their keys.
  std::optional<state_seen> state;
  std::map<digest, graph_seen> graphs;
  std::map<std::string, answer_given> answers;
  std::vector<digest> launched_until_ready;
  std::vector<digest> launched_by_probe;
  std::map<digest, graph_replayed> replays;
  bool has_begun_replays = false;
  std::vector<stage_changes> changes;
  std::vector<std::string> evidence_failures;
  std::optional<request> last_served;
};

using stories = std::vector<process_story>;

// " on rank 1", or nothing if the job has one rank.
[[nodiscard]] std::string on_rank(const process_story& story);

}  // namespace medusa::cli
