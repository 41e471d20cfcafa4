// How the stages went in a checking start, which restores the archive that a capture has just recorded.
#pragma once

#include <vector>

#include "cli/differences.hpp"

namespace medusa::cli {

// A checking start did not restore a stage that was saved.
class stage_missed : public error {
 public:
  stage_missed(const std::string& message, std::uint32_t stage, std::string reason = {})
      : error(message), stage_(stage), reason_(std::move(reason)) {}
  [[nodiscard]] std::uint32_t stage() const { return stage_; }
  // The miss's reason, such as "module_missing". It is empty if the start did not get to the stage.
  [[nodiscard]] const std::string& reason() const { return reason_; }

 private:
  std::uint32_t stage_;
  std::string reason_;
};

// One rank in a normal and in a checking start.
struct checked_rank {
  const process_story* normal = nullptr;
  const process_story* restored = nullptr;
  std::vector<const stage_checked*> results;  // for each stage; null if it is not saved

  [[nodiscard]] bool restores(std::size_t stage) const {
    return stage < results.size() && results[stage] != nullptr && results[stage]->outcome == "restored";
  }
};

struct checked_start {
  finished_start start;
  std::vector<checked_rank> ranks;
};

// Throws stage_missed if a stage missed or was not reached.
[[nodiscard]] checked_start match_stages(const recording& normal, finished_start restored, starter& warnings);

}  // namespace medusa::cli
