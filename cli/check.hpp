// Judges the second start of a capture.
#pragma once

#include <vector>

#include "cli/start.hpp"

namespace medusa::cli {

// Returns, for each stage of the recorded rank, how it went in the second start, or null if it is not saved.
// Throws if a stage missed or was not reached. Warns of buffers whose contents differ between the starts.
[[nodiscard]] std::vector<const stage_checked*> check_rank(const process_story& recorded,
                                                           const stories& second, starter& warnings);

}  // namespace medusa::cli
