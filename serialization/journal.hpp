// How a process tells `medusa capture` what it recorded or restored.
//
// Each process that begins a stage appends chunks and entries to a file of its own in the folder that
// MEDUSA_JOURNAL names. Each entry that it has appended is whole, however the process ends. Journals do not
// outlive the command that reads them, so their format has no version.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "serialization/evidence.hpp"

namespace medusa {

// The first entry of a journal, unless the process failed before it could write this entry.
struct process_began {
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  std::uint64_t capture_id = 0;
  machine_record machine;
  range addresses;
};

// A recording process ended a stage. `stage.memory.held_later` is not known yet.
struct stage_recorded {
  stage_entry stage;
  std::vector<placement> placements;  // only the placements that no earlier entry holds
  std::vector<input_seen> inputs;
};

// The peak of device memory held outside stages since the last stage ended. It counts towards `held_later` of
// every stage so far.
struct memory_held {
  std::uint64_t bytes = 0;
};

// A process of the checking start ended a stage, and built all the stage's graphs.
struct stage_checked {
  std::string name;
  std::string outcome;  // "restored", "always_runs" or "miss"
  std::string reason;   // a stable code, for a miss
  std::string message;
  std::uint64_t microseconds = 0;  // blocked in medusa_stage_begin
  // The blocks of its inputs that differ from the capture's, each as input * most_blocks + block.
  std::vector<std::uint64_t> changed_inputs;
  std::vector<noisy_value> noisy_values;  // that the program has named since the previous stage
};

struct warning_given {
  std::string message;
};

// The process cannot record, or cannot go on recording. The capture fails with this message.
struct recording_failed {
  std::string message;
};

struct became_ready {};

// The process has called the C API after all, so the graphs that it instantiated before do not count.
struct graphs_withdrawn {};

using journal_entry =
    std::variant<process_began, stage_recorded, memory_held, stage_checked, warning_given, recording_failed,
                 became_ready, graphs_withdrawn, state_seen, graph_seen, answer_given, graphs_launched,
                 replays_began, graph_replayed, stage_changes, cache_noted, stage_objection, request_served,
                 evidence_failed>;

// Appends to a journal, and stores each chunk once. Safe on several threads. Once a write has failed, all
// later writes fail too. A reader can detect the failure even on a full disk, so it never mistakes a broken
// journal for the journal of a shorter start.
class journal_writer final : public chunk_sink {
 public:
  explicit journal_writer(const std::string& folder);
  ~journal_writer() override;

  // A small chunk may be written only with the next entry. A reader learns of chunks from entries alone.
  chunk_id put(std::string_view bytes) override;
  void append(const journal_entry& entry) { append_all({&entry, 1}); }
  void append_all(std::span<const journal_entry> entries);  // in one write

 private:
  struct state;
  std::unique_ptr<state> state_;
};

}  // namespace medusa
