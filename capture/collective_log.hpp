// Which graph nodes NCCL added for which calls. It sees only the stage's thread.
#pragma once

#include <map>
#include <optional>
#include <unordered_set>

#include "runtime/collectives.hpp"

namespace medusa {

struct collective_group {
  std::vector<live_collective> calls;
  CUcontext context = nullptr;
  std::vector<CUgraphNode> nodes;
};

class collective_log {
 public:
  // A call outside a group counts as a group of its own. NCCL adds the nodes when the outermost ends.
  void enter_group() { ++depth_; }
  void add_call(const live_collective& call, CUstream stream);
  // Whether it closed a group that was captured.
  bool leave_group();

  void forget(CUgraph graph) { groups_.erase(graph); }
  [[nodiscard]] bool is_empty() const { return groups_.empty(); }
  // In the order of their calls.
  [[nodiscard]] std::vector<collective_group> groups_in(CUgraph graph) const;

 private:
  int depth_ = 0;
  collective_group open_;
  std::optional<CUgraph> target_;  // null for calls that are not captured
  std::unordered_set<CUgraphNode> earlier_nodes_;
  std::map<CUgraph, std::vector<collective_group>> groups_;
};

}  // namespace medusa
