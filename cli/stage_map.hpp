// Tells which of a rank's restored stages has a graph, uses a buffer or kernel, or changes a block of memory.
#pragma once

#include "cli/check.hpp"

namespace medusa::cli {

using stage_set = std::set<std::uint32_t>;

class stage_map {
 public:
  // `watched` is the same rank in a start that found what each stage changes, and may be null. Its repairs
  // count only if it is the start that was checked.
  stage_map(const checked_rank& rank, const process_story* watched);

  struct stage {
    std::vector<std::string> graphs;  // their keys
    std::set<memory_span> lost;       // what it changes, and a restore does not
    std::set<memory_span> saved;      // what it changes, and a restore should
  };

  // By their numbers.
  [[nodiscard]] const std::map<std::uint32_t, stage>& restored() const { return stages_; }
  [[nodiscard]] stage_set owners_of(const std::vector<digest>& graphs) const;
  [[nodiscard]] stage_set users_of(std::uint64_t buffer_address) const;
  [[nodiscard]] stage_set users_of(const kernel_seen& kernel) const;
  // The stages that have the block in this list of theirs.
  [[nodiscard]] stage_set with(std::set<memory_span> stage::* list, const memory_span& block) const;

 private:
  std::map<std::uint32_t, stage> stages_;
  std::map<digest, std::uint32_t> graph_owners_;
  std::map<std::uint64_t, stage_set> buffer_users_;
  std::map<std::pair<digest, std::string>, stage_set> kernel_users_;  // by image and name
};

}  // namespace medusa::cli
