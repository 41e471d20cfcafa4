// Chooses the files of the caches that a capture's starts used, and stores them in an archive.
#pragma once

#include <set>

#include "cli/plan/known_caches.hpp"
#include "serialization/start_plan.hpp"

namespace medusa::cli {

// What a capture's starts have shown of the caches.
struct cache_use {
  std::uint64_t began = 0;                 // nanoseconds since 1970
  std::set<std::string> opened_folders;    // those in which a process opened a file
  std::set<std::string> plugin_variables;  // the variables of the caches that a plugin carries
  std::vector<std::string> secrets;
};

using warner = std::function<void(const std::string&)>;

// A cache serves many programs. So this takes only the files that were written since the capture began, and
// those of the folders in which a file was opened. Locks, logs, weights and files with a secret stay out.
[[nodiscard]] std::vector<cache_record> pack_caches(chunk_sink& sink, const cache_use& use,
                                                    const warner& warn);

// Takes all of the start cache's regular files, except unfinished ones.
[[nodiscard]] std::vector<cached_file> pack_start_cache(chunk_sink& sink, const std::string& folder,
                                                        const warner& warn);

}  // namespace medusa::cli
