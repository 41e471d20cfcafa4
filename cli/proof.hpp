// The starts of a capture. It records a warm start, checks the archive with a restored one, and acts on each
// difference until there is none. docs/evidence.md describes the steps.
#pragma once

#include "cli/verdict.hpp"

namespace medusa::cli {

inline constexpr std::uint32_t most_starts = 6;

// The modules that the saved stages use, and whose images the archive does not hold.
[[nodiscard]] std::vector<module_record> modules_left_to_program(const chunk_source& chunks,
                                                                 const std::vector<stage_entry>& stages);

// The plan of a capture's first start.
[[nodiscard]] evidence_plan first_plan();
// Records with `plan`. If replays make the command fail, it records again and leaves them out of the plan.
[[nodiscard]] finished_start record_safely(starter& command, evidence_plan& plan);

class proof {
 public:
  // `first` was recorded with `plan`. The archives for checking starts go to `candidate`.
  proof(starter& command, std::string candidate, evidence_plan plan, finished_start first);

  // Throws if the archive cannot be used at all.
  void run();

  // The start to publish, with all that was learned of its stages.
  [[nodiscard]] const recording& normal() const { return *normal_; }
  // Null if no stage is left that a checking start could restore.
  [[nodiscard]] const checked_start* checked() const { return checked_ ? &*checked_ : nullptr; }
  [[nodiscard]] const evidence_record& evidence() const { return evidence_; }
  // How much longer the first start took than a warm one, if it filled a cache.
  [[nodiscard]] std::optional<double> seconds_filling_caches() const { return seconds_filling_caches_; }

 private:
  [[nodiscard]] std::uint32_t starts_left() const {
    return most_starts - std::min(most_starts, command_.starts());
  }
  // Several hosts always record and check once more after their first check.
  [[nodiscard]] std::uint32_t fixed_starts_after_check() const { return has_other_hosts_ ? 2 : 0; }
  [[nodiscard]] rank_plan& plan_of(std::uint32_t rank);
  [[nodiscard]] std::unique_ptr<recording> record();
  [[nodiscard]] std::unique_ptr<recording> record_for_noise();
  void record_again_if_needed();
  void check();
  void check_first();
  void check_allowing_for_generated_code();
  void check_or_give_up();
  void explain(const verdict& found);
  // Whether there is room to record and check once more.
  [[nodiscard]] bool has_another_round() const { return starts_left() >= 2 && !has_other_hosts_; }
  [[nodiscard]] std::map<std::uint32_t, std::string> blame(const verdict& found) const;
  void make_stages_run(const verdict& found);
  void object(const stage_set& stages, const std::string& reason);
  void run_from(std::uint32_t first, const std::string& reason);
  [[nodiscard]] stage_set stages_to_check() const;
  void conclude(const verdict& found);

  starter& command_;
  std::string candidate_;
  evidence_plan plan_;
  std::unique_ptr<recording> normal_;
  std::optional<checked_start> checked_;
  std::unique_ptr<recording> second_;  // the start that explained differences, unless it has become `normal_`
  std::optional<explanation> explained_;
  std::set<std::string> cache_variables_;
  // Captures on several hosts start together and cannot agree on a next step, so they take fixed ones.
  bool has_other_hosts_ = false;
  evidence_record evidence_;
  std::optional<double> seconds_filling_caches_;
};

}  // namespace medusa::cli
