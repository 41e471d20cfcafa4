// Reads a graph back from the driver, to compare the program's own with the one that a restore built.
// It shares no code with the reader that saves graphs, so that a mistake in that reader shows.
#pragma once

#include <set>

#include "evidence/globals.hpp"

namespace medusa {

struct graph_reading {
  digest exact;
  digest portable;  // with pointers to globals replaced by their names
  std::set<std::uint64_t>
      pointers;  // into the fixed range: whole parameters, and operands of copies and fills
  std::set<std::uint64_t> possible_pointers;  // into the fixed range, from inside larger parameters
  bool has_events = false;
};

// For one thread at a time.
class graph_read_back {
 public:
  graph_read_back(process_state& process, global_catalog& globals) : process_(process), globals_(globals) {}

  // The digests do not depend on the order in which the driver lists nodes and edges. NCCL adds other nodes
  // in each start, so of a graph with collectives only the stage's own kernels count.
  [[nodiscard]] graph_reading read(CUgraph graph, const graph_entry& entry, const stage_record& stage);

 private:
  process_state& process_;
  global_catalog& globals_;
  // The names and parameters of kernels. They are valid while the module table's version is unchanged.
  std::map<std::pair<CUfunction, CUkernel>, kernel_record> kernels_;
  std::uint64_t modules_version_ = 0;
};

}  // namespace medusa
