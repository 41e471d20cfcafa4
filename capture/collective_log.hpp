// Notes which graph nodes NCCL added for which of its calls. Only calls on the stage's thread are noted.
#pragma once

#include <map>
#include <optional>

#include "runtime/ranks/collectives.hpp"

namespace medusa {

struct collective_group {
  std::vector<live_collective> calls;
  CUcontext context = nullptr;
  std::vector<CUgraphNode> nodes;
};

class collective_log {
 public:
  // A call outside a group counts as a group of its own. NCCL adds the nodes when the outermost ends, and the
  // program may capture other work until then. So only what appears during one of NCCL's calls counts as
  // NCCL's.
  void enter_group() { ++depth_; }
  // Call one of these just before NCCL gets a collective or the end of a group, and `leave_group` just after.
  void add_call(const live_collective& call, CUstream stream);
  void expect_group_end();
  // Returns whether this closed an outermost group whose calls were in a stream capture.
  bool leave_group();

  void forget(CUgraph graph) { groups_.erase(graph); }
  [[nodiscard]] bool is_empty() const { return groups_.empty(); }
  // Returns the groups in the order of their calls.
  [[nodiscard]] std::vector<collective_group> groups_in(CUgraph graph) const;

 private:
  [[nodiscard]] std::vector<CUgraphNode> take_new_nodes();

  int depth_ = 0;
  collective_group open_;
  std::optional<CUgraph> target_;  // the open group's graph; null outside a stream capture
  std::optional<std::vector<CUgraphNode>> earlier_nodes_;  // set during a call that may add nodes
  std::map<CUgraph, std::vector<collective_group>> groups_;
};

}  // namespace medusa
