// Gathers the evidence about saved graphs, in a start that `medusa capture` compares: it reads each graph
// back, notes its launches, and replays it. Safe on several threads.
#pragma once

#include <atomic>
#include <deque>
#include <functional>

#include "evidence/replay.hpp"
#include "serialization/journal.hpp"

namespace medusa {

class graph_witness {
 public:
  graph_witness(process_state& process, global_catalog& globals, journal_writer& journal)
      : process_(process), globals_(globals), journal_(journal) {}

  // A normal start calls this for each graph that the program puts. The graph is cloned for its replay.
  void note_put(CUgraph graph, const graph_entry& entry, const stage_record& stage);
  // A restored start instantiates each graph through this, and `real` calls the driver. Launches are never
  // hooked, so the executable graph gets one more node, which depends on no other and notes that it has run.
  [[nodiscard]] CUgraphExec instantiate(CUgraph graph, const graph_entry& entry, const stage_record& stage,
                                        const std::function<CUgraphExec()>& real);
  // The graphs since the last call belong to this stage. If `stage` is null, they are not to be replayed.
  void end_stage(const stage_record* stage);

  // Returns the restored graphs that have run since the last call. All work on the GPUs must have finished.
  [[nodiscard]] std::vector<digest> take_launched();

  // A normal start replays every graph that can run alone. It stops at the first graph that faults.
  void replay_copies();
  // A restored start replays the graphs that the normal start replayed. `exec_of` returns null for a graph
  // that is gone.
  void replay_restored(const std::vector<digest>& wanted,
                       const std::function<CUgraphExec(const std::string&)>& exec_of);

 private:
  struct followed_graph {
    std::string key;
    graph_reading reading;
    bool can_run_alone = false;
    std::uint64_t flags = 0;
    owned_graph copy;
    std::shared_ptr<const stage_reach> stage;  // null if the graph is not to be replayed
    std::atomic<bool> was_launched = false;
  };

  followed_graph& follow(CUgraph graph, const graph_entry& entry, const stage_record& stage);
  [[nodiscard]] std::vector<followed_graph*> replayable();

  process_state& process_;
  global_catalog& globals_;
  journal_writer& journal_;
  std::mutex mutex_;
  std::deque<followed_graph> graphs_;  // never shrinks, so pointers stay valid
  std::size_t first_of_stage_ = 0;
};

}  // namespace medusa
