// Keeps track of the prepared graphs that the program has got, so that each behaves as if it had been
// instantiated from the program's own graph. Safe on several threads.
#pragma once

#include <atomic>
#include <functional>
#include <set>
#include <unordered_map>

#include "restore/unstaged/prepared_graph.hpp"

namespace medusa {

class handed_graphs {
 public:
  // The program got `prepared` for its `graph`, whose nodes are these.
  void add(const prepared_graph& prepared, CUgraph graph, std::vector<CUgraphNode> nodes);
  // Makes a call that names a node of an executable graph, with the node that the driver knows it by.
  CUresult with_node(CUgraphExec exec, CUgraphNode node, const std::function<CUresult(CUgraphNode)>& call);

  // Makes a call that destroys an executable graph, or fails and leaves it as it was.
  CUresult destroying(CUgraphExec exec, const std::function<CUresult()>& call);
  // Call these when a handle is destroyed, because the driver may give it out again.
  void forget(CUgraphExec exec);
  void forget(CUgraph graph);
  void forget(CUgraphNode node);

  // An executable graph retains its graph's user objects, which a prepared one cannot do. The driver does not
  // list a graph's user objects, and they pass into clones and child nodes. So once any graph has retained
  // one, every clone and every graph with children is assumed to have one.
  void note_user_object(CUgraph graph);
  void note_clone(CUgraph clone);
  [[nodiscard]] bool may_have_user_objects(CUgraph graph, bool has_children) const;

 private:
  struct handed {
    CUgraph graph = nullptr;
    std::shared_ptr<source_graph> source;
    std::vector<CUgraphNode> theirs;                      // the program's nodes
    std::vector<CUgraphNode> ours;                        // the source graph's, in the same order
    std::unordered_map<CUgraphNode, std::size_t> places;  // positions in `theirs`, made at the first update
  };

  std::atomic<bool> has_handed_any_ = false;
  std::atomic<bool> has_seen_user_object_ = false;
  mutable std::mutex mutex_;
  std::map<CUgraphExec, handed> handed_;
  std::set<CUgraph> with_user_objects_;
};

}  // namespace medusa
