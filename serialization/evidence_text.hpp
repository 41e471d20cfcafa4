// Says what a capture proved about its archive. `capture`, `inspect` and a restored start all use these
// words.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "serialization/records.hpp"

namespace medusa {

// Of the saved graphs of all ranks.
struct graph_coverage {
  std::uint64_t saved = 0;
  std::uint64_t by_answers = 0;
  std::uint64_t by_replays = 0;
};

[[nodiscard]] graph_coverage coverage_of(const index_record& index);

// "compared", "unchecked", or "not_recorded" for an archive that holds no evidence.
[[nodiscard]] const char* code_of(check_level level);
// "none", "answers" or "replay".
[[nodiscard]] const char* code_of(graph_reach reach);
[[nodiscard]] graph_reach reach_of(const stage_entry& stage, std::size_t graph);

// One clause, such as "answers reached 3 of its 4 graphs at capture".
[[nodiscard]] std::string evidence_clause(const index_record& index);
// All of the evidence, a line for each part.
[[nodiscard]] std::vector<std::string> evidence_lines(const index_record& index);
// The same as numbers, by their names in JSON.
[[nodiscard]] std::vector<std::pair<const char*, std::uint64_t>> evidence_numbers(const index_record& index);

}  // namespace medusa
