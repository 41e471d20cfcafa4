// Describes the command and the software that a capture runs, as the archive's origin.
#pragma once

#include "cli/plan/planner.hpp"
#include "restore/archive/likeness.hpp"

namespace medusa::cli {

// Finds the command's program as a shell would.
[[nodiscard]] start_request request_for(const word_list& command);

// `ranks` are the processes that the archive will hold.
[[nodiscard]] origin_record take_origin(const word_list& command, const planner& whole_start,
                                        const std::vector<const process_story*>& ranks);

}  // namespace medusa::cli
