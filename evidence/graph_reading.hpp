// Reads a graph back from the driver, to compare the program's own with the one that a restore built.
// It shares no code with the reader that saves graphs, so that a mistake in that reader shows.
#pragma once

#include <set>

#include "evidence/globals.hpp"

namespace medusa {

struct graph_reading {
  digest exact;
  digest portable;  // with pointers to globals replaced by their names
  // The graph's pointers into the fixed range.
  std::set<std::uint64_t> pointers;           // whole parameters, and operands of copies and fills
  std::set<std::uint64_t> possible_pointers;  // words inside larger parameters, which may be padding
  bool has_events = false;
};

// The digests do not depend on the order in which the driver lists nodes and edges. NCCL adds other nodes in
// each start, so of a graph with collectives only the stage's own kernels count.
[[nodiscard]] graph_reading read_back(CUgraph graph, const graph_entry& entry, const stage_record& stage,
                                      const global_list& globals, range fixed_range);

}  // namespace medusa
