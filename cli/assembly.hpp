// Makes an archive of a recorded start.
#pragma once

#include <string>
#include <vector>

#include "cli/start.hpp"
#include "serialization/origin.hpp"

namespace medusa::cli {

// One process for each rank, in the order of the ranks. Of replicas it keeps one. Throws if there is no rank,
// or if one archive cannot serve all the processes.
[[nodiscard]] std::vector<const process_story*> choose_ranks(const stories& all);

// Writes a new file, and returns its index. With no ranks, the archive is for any machine. It has a start
// plan if `whole_start` is given, and an origin if `origin` is.
index_record assemble(const std::vector<const process_story*>& ranks, const std::string& path,
                      const evidence_record& evidence = {}, const planner* whole_start = nullptr,
                      const origin_record* origin = nullptr);

}  // namespace medusa::cli
