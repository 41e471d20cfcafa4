// How a start went: the summary line, and the file of `medusa run --report`.
#pragma once

#include <optional>
#include <vector>

#include "restore/reporting/miss.hpp"
#include "serialization/records.hpp"

namespace medusa {

enum class outcome { restored, always_runs, miss };

struct stage_report {
  std::string name;
  outcome result = outcome::miss;
  std::optional<reason> why;  // of a miss
  std::string message;
  std::uint64_t graphs = 0;              // that were restored
  std::uint64_t microseconds = 0;        // in medusa_stage_begin
  std::uint64_t total_microseconds = 0;  // until medusa_stage_end
};

struct start_report {
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  std::string archive;
  machine_record machine;
  std::vector<stage_report> stages;
  const index_record* index = nullptr;  // the archive's, once it is known to fit this machine
  bool is_checking = false;             // capture is still gathering the archive's evidence
};

[[nodiscard]] const char* code_of(outcome result);
[[nodiscard]] std::string summary_of(const start_report& report);
// Replaces this rank's part of the file, which the ranks of a start share.
void write_report(const std::string& path, const start_report& report);

}  // namespace medusa
