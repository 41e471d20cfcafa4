// Puts a plan's caches in place. It writes only inside their folders, and never replaces a file.
#pragma once

#include "cli/plan/known_caches.hpp"
#include "serialization/start_plan.hpp"

namespace medusa::cli {

// Places each cache whose conditions hold, where the environment with `changes` has it. A cache that cannot
// be placed is logged, and left for the program to fill.
void place_caches(const chunk_source& source, const std::vector<cache_record>& caches,
                  const variable_map& changes = {});

// Returns a folder that holds these files, and that only this user can write to. Later starts from the same
// archive find it filled. Making a new folder removes those that no start has used for a week. Throws if it
// cannot be made.
[[nodiscard]] std::string place_start_cache(const chunk_source& source,
                                            const std::vector<cached_file>& files);

}  // namespace medusa::cli
