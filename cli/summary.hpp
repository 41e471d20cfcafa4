// What `medusa capture` says of the stages in its archive.
#pragma once

#include "cli/check.hpp"

namespace medusa::cli {

// Throws if no stage could be saved on all ranks, or if the checking start restored none. A stage that always
// runs only because restoring it could change a result does not fail a capture. `checked` may be null.
void require_a_usable_stage(const recording& normal, const checked_start* checked);

void log_summary(const index_record& index, const recording& normal, const checked_start* checked);

// Says what the carried caches save, if there are any. `seconds` is absent if they were warm from the start.
void log_caches(const recording& normal, std::optional<double> seconds);

}  // namespace medusa::cli
