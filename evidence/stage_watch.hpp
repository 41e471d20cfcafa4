// Finds what one stage changes in memory that was there before it.
//
// Capture does this only after a comparison has shown a difference. The blocks that differed are "watched":
// they are copied when the stage begins, so that the stage can save exactly the words that it changed. All
// other memory only gets digests, which tell the command what else the stage changes, and become the inputs
// of a stage that is repaired.
#pragma once

#include "evidence/survey.hpp"

namespace medusa {

struct changed_words {
  range addresses;
  std::optional<listed_global> global;  // the global that holds the words, if one does
};

class stage_watch {
 public:
  // Call when the stage begins.
  stage_watch(process_state& process, global_catalog& globals, const std::vector<area_seen>& watched);

  // Returns the watched words that have changed, apart from `ignored`, for the stage to save. It may be
  // called more than once.
  [[nodiscard]] std::vector<changed_words> repair(const range_set& ignored, bool others_may_launch);
  // Why the stage has to run instead, or empty. It completes "it always runs: ".
  [[nodiscard]] const std::string& objection() const { return objection_; }
  // Call when the stage has ended. Other threads wrote `written_elsewhere`.
  [[nodiscard]] stage_changes changes(const range_set& written_elsewhere);
  // Returns the stage's inputs, or nothing unless something was repaired. Call after `changes`.
  [[nodiscard]] std::vector<input_seen> inputs() const;

 private:
  struct watched_block {
    const area_seen* area = nullptr;
    std::string bytes;                   // a copy of the block, if it fits in the budget
    std::vector<std::uint64_t> digests;  // otherwise, the digests of its parts
  };

  [[nodiscard]] std::vector<range> changed_in(const watched_block& block, const memory_part& part,
                                              const memory_survey& now, memory_reader& reader) const;
  // Returns why the block's change cannot be saved, or nothing if it can.
  [[nodiscard]] std::string obstacle_to_repair(const watched_block& block, const holder& owner) const;

  process_state& process_;
  global_catalog& globals_;
  memory_survey at_begin_;
  std::vector<area_seen> areas_;
  std::vector<watched_block> watched_;
  std::set<memory_span> repaired_;
  std::set<memory_span> lost_;
  range_set repaired_addresses_;
  std::string objection_;
};

// Completes "it always runs: " for a stage that changes this area.
[[nodiscard]] std::string why_a_change_matters(const area_seen& area);

}  // namespace medusa
