// The context in which each copy node and fill node of the program's graphs runs. Safe on several threads.
//
// The driver has no call that tells it. But it matters: an executable graph refuses an update that names
// another context than the node's. So Medusa notes the context when the program adds or captures such a node.
#pragma once

#include <mutex>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "runtime/driver/driver.hpp"

namespace medusa {

class node_context_table {
 public:
  void note_added(CUgraph graph, CUgraphNode node, CUcontext context);
  // The program has just made a copy or a fill in this stream. Does nothing unless that was captured.
  void note_captured(CUstream stream);
  void note_changed(CUgraphNode node, CUcontext context);
  void note_cloned(CUgraph clone, CUgraph graph);
  // Call these before a handle is destroyed, because the driver may give it out again.
  void forget(CUgraph graph);
  void forget(CUgraphNode node);

  // Returns the node's context, or null if that is not known. The nodes of a child graph are copies that the
  // driver made, so theirs is known only if all copies and fills of the process have had the same context.
  [[nodiscard]] CUcontext find(CUgraphNode node) const;
  // Whether the node could run in another context than this one.
  [[nodiscard]] bool may_run_elsewhere(CUgraphNode node, CUcontext context) const;

 private:
  struct known_node {
    CUgraph graph = nullptr;
    CUcontext context = nullptr;
  };

  [[nodiscard]] CUcontext find_locked(CUgraphNode node) const;

  mutable std::mutex mutex_;
  std::unordered_map<CUgraphNode, known_node> nodes_;
  std::unordered_map<CUgraph, std::unordered_set<CUgraphNode>> by_graph_;
  std::set<CUcontext> ever_used_;
};

}  // namespace medusa
