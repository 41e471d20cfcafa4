// Runs one saved graph from inputs that are equal in a normal and a restored start, and tells what it wrote.
//
// The replay copies the memory that the graph may use, zeroes its scratch, and afterwards puts everything
// back. The copy has a fixed budget: small buffers are taken whole, and of a large buffer only a window after
// each of the graph's pointers.
#pragma once

#include "evidence/graph_reading.hpp"
#include "evidence/survey.hpp"

namespace medusa {

// What the graphs of one stage may use.
struct stage_reach {
  std::uint32_t device = 0;
  std::vector<range> buffers;  // sorted by address
  // The buffers that every replay examines, since a graph may reach them through a table of pointers.
  std::vector<range> indirect_buffers;
  std::vector<module_pointer> modules;
};

// Returns nothing if the stage's graphs may wait for another process, or write its memory.
[[nodiscard]] std::optional<stage_reach> reach_of(process_state& process, const stage_record& stage,
                                                  const std::vector<const graph_reading*>& graphs);

// A graph can be replayed only if all that its stage may use is still there, and all that it points at.
[[nodiscard]] bool is_intact(process_state& process, const stage_reach& stage);
[[nodiscard]] bool is_intact(process_state& process, const graph_reading& graph);

// An output is zero if the run wrote nothing. Throws if the graph faults or does not end, after which the
// context may be of no further use. All work on the GPUs must have finished.
[[nodiscard]] graph_replayed replay(process_state& process, const memory_survey& survey,
                                    const stage_reach& stage, const graph_reading& graph, CUgraphExec exec);

}  // namespace medusa
