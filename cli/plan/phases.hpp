// The whole start by phase, as a capture measures it: what a restore saves, and what is left.
#pragma once

#include "cli/story.hpp"
#include "serialization/start_plan.hpp"

namespace medusa::cli {

// One start's times in microseconds, from its launch. A moment that never came is absent.
struct start_times {
  std::optional<std::uint64_t> cuda_used;
  std::optional<std::uint64_t> first_stage;
  std::uint64_t ready = 0;
  // The time that each stage took to run or to restore, without capture's own work, on the slowest rank.
  // A checking start has none for a stage that it ran.
  std::vector<std::optional<std::uint64_t>> stages;
};

// `folder` is the start's folder of journals, and `began` is its launch, as boot_time() gives it.
[[nodiscard]] start_times measure_start(const std::string& folder, std::uint64_t began, std::uint64_t ready,
                                        const stories& processes);

// `restored` is null if no start was restored. A stage that it ran counts with its time in `warm`, which is
// the last recording start, since the first may have filled caches in that stage.
[[nodiscard]] std::vector<phase_record> phases_of(const start_times& normal, const start_times& warm,
                                                  const start_times* restored);

// A table for people, with a heading.
[[nodiscard]] std::vector<std::string> phase_lines(const std::vector<phase_record>& phases,
                                                   const machine_record& machine);

// Adds a row with the phases of capture's first start, to compare this start's with.
void add_normal_start_to_timeline(const std::vector<phase_record>& phases);

}  // namespace medusa::cli
