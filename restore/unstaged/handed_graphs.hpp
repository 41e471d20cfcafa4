// Follows the program's graphs, so that a prepared executable graph behaves like one instantiated from them.
// Safe on several threads.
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
  // The driver may give each of these handles out again.
  void forget(CUgraphExec exec);
  void forget(CUgraph graph);
  void forget(CUgraphNode node);

  // An executable graph retains its graph's user objects, which a prepared one cannot do. The driver does
  // not list them, and they pass into clones and child nodes, so those are suspect once any has been seen.
  void note_user_object(CUgraph graph);
  void note_clone(CUgraph clone);
  [[nodiscard]] bool may_have_user_objects(CUgraph graph, bool has_children) const;

 private:
  struct handed {
    CUgraph graph = nullptr;
    std::shared_ptr<source_graph> source;
    std::vector<CUgraphNode> theirs;
    std::vector<CUgraphNode> ours;
    std::unordered_map<CUgraphNode, std::size_t> places;  // made at the first update
  };

  std::atomic<bool> has_handed_any_ = false;
  std::atomic<bool> has_seen_user_object_ = false;
  mutable std::mutex mutex_;
  std::map<CUgraphExec, handed> handed_;
  std::set<CUgraph> with_user_objects_;
};

}  // namespace medusa
