// What `medusa run` does with a start plan, before it becomes the program.
#pragma once

#include "cli/commands.hpp"
#include "restore/archive/likeness.hpp"

namespace medusa::cli {

struct followed_plan {
  bool is_all_there_is = false;  // the archive was made from this command, and holds no stage and no graph
};

// Starts reading ahead, and puts the caches in place. A part that fails is logged and left out. An archive
// that cannot be opened is left for the library to report. `archives` and `ranks` are as sort_by_likeness
// leaves them.
followed_plan follow_plan(const options& chosen, std::vector<listed_archive> archives,
                          const std::vector<unlikeness>& ranks);

}  // namespace medusa::cli
