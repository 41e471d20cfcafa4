// Runs one saved graph from inputs that are equal in a normal and a restored start, and tells what it wrote.
//
// The memory that the graph may use is copied first, its scratch is zeroed, and afterwards all is put back.
// That copy has a fixed budget: small buffers are taken whole, and of a large one a window after each
// pointer.
#pragma once

#include "evidence/graph_reading.hpp"
#include "evidence/survey.hpp"

namespace medusa {

// What the graphs of one stage may use.
struct stage_reach {
  std::uint32_t device = 0;
  std::vector<range> buffers;
  std::vector<module_pointer> modules;
};

// Nothing if the stage's graphs may wait for another process, or write its memory.
[[nodiscard]] std::optional<stage_reach> reach_of(process_state& process, const stage_record& stage);

// Whether all that the graph needs is still there.
[[nodiscard]] bool can_replay(process_state& process, const stage_reach& stage, const graph_reading& graph);

// An output is zero if the run wrote nothing. Throws if the graph faults or does not end, after which the
// context may be of no further use. The GPUs must have settled.
[[nodiscard]] graph_replayed replay(process_state& process, const memory_survey& survey,
                                    const stage_reach& stage, const graph_reading& graph, CUgraphExec exec);

}  // namespace medusa
