// The outcome of a start, as the summary line of the log and as the file of `medusa run --report`.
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
  std::optional<reason> why;  // set only for a miss
  std::string message;
  std::uint64_t graphs = 0;              // how many were restored
  std::uint64_t microseconds = 0;        // spent inside medusa_stage_begin
  std::uint64_t total_microseconds = 0;  // from that call until medusa_stage_end
};

// Why an engine's plugin has left the start to the engine.
struct cause_report {
  std::string reason;
  std::string message;
};

struct start_report {
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  std::string archive;
  machine_record machine;
  std::vector<stage_report> stages;
  const index_record* index = nullptr;  // the archive's index; null unless the archive fits this machine
  bool is_checking = false;  // a checking start of `medusa capture`, whose archive has no evidence yet
  std::optional<cause_report> declined;
};

[[nodiscard]] const char* code_of(outcome result);
[[nodiscard]] std::string summary_of(const start_report& report);
// Returns a JSON object with the number of "stages" by outcome, and the "reason" and "message" of the first
// miss. Where no stage has missed yet, those are of `coming`, or null.
[[nodiscard]] std::string tally_of(const start_report& report, const std::optional<miss>& coming);
// Replaces this rank's entry in the file, which the ranks of a start share. If `path` is a stream, such as
// /dev/stdout, it appends a report of this rank alone. It throws if the file holds anything but a report.
void write_report(const std::string& path, const start_report& report);

}  // namespace medusa
