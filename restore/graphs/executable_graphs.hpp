// Owns the executable graphs and the values of restored stages. Safe on several threads.
//
// A stage counts as restored before its graphs exist. A background thread builds them in their recorded order
// while the program carries on, and ends when it has nothing left to do. Instantiation does not scale across
// threads, so only the thread that has "the turn" builds. A program's thread that asks for an unbuilt graph
// gets the turn before the background thread does.
//
// Lock order: the turn, then the mutex, then the locks of the reserve and of the values.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <set>
#include <unordered_map>

#include "restore/archive/prepared_stage.hpp"
#include "restore/graphs/graph_builder.hpp"
#include "restore/graphs/graph_memory_reserve.hpp"
#include "restore/graphs/restored_values.hpp"
#include "runtime/memory/memory.hpp"

namespace medusa {

// A graph with NCCL calls. All ranks issue those together, before their stage is added.
struct collective_graph {
  std::unique_ptr<partial_graph> partial;
  std::set<ncclComm_t> communicators;
};

class executable_graphs {
 public:
  executable_graphs(const chunk_source& chunks, device_table& devices, memory_manager& memory,
                    graph_witness* witness = nullptr)
      : chunks_(chunks),
        devices_(devices),
        memory_(memory),
        builder_(chunks, devices, witness),
        reserve_(devices),
        values_(chunks) {}

  // Takes the values and the decoded graphs out of a stage that has been restored, and starts building.
  // `issued` has an entry for each of the stage's graphs that has NCCL calls, in their order.
  void add(prepared_stage& prepared, std::vector<collective_graph> issued);

  // ---- For the program. These return null, nothing or false for an unknown key, and throw on a failure.

  // Builds the graph now if it has not been built.
  [[nodiscard]] CUgraphExec graph(const std::string& key);
  // Launches the graph. If the driver refuses to build it, this launches its nodes one by one.
  [[nodiscard]] bool launch(const std::string& key, CUstream stream);
  // Returns a new CUgraph, which the caller owns.
  [[nodiscard]] CUgraph copy(const std::string& key);
  [[nodiscard]] std::optional<std::string_view> value(const std::string& key) { return values_.get(key); }

  // ---- Device memory

  [[nodiscard]] const graph_memory_reserve& reserve() const { return reserve_; }
  // Builds every graph that is still queued, which empties the reserve. Call it when the program runs out of
  // device memory: what is free afterwards is what a normal start would have.
  void build_queued();

  // ---- Withdrawing. The key of a withdrawn graph is no longer found, and the graph is never built.

  // The program has discarded the stage. What it has been handed stays valid.
  void withdraw_last_stage();
  // The program is destroying an event, which must not be passed to the driver afterwards.
  void withdraw_users_of(CUevent event);
  // NCCL cannot destroy a communicator while a graph that uses it exists, so this destroys those graphs.
  void destroy_graphs_of(ncclComm_t communicator);
  // Runs a call that may destroy a context, while nothing is being built. If the context is gone, `call`
  // returns its device, and the graphs that use that device are withdrawn.
  void while_idle(const std::function<std::optional<std::uint32_t>()>& call);

  // ---- The end of start-up, and of the process

  // Drops the large values that the program has not asked for. Once the graphs are built, it also drops the
  // stages' records and the builder's caches. Whatever is needed later is read from the archive again.
  void release_host_memory();
  // Waits for the background thread to end, and starts no other. It makes no CUDA call.
  void stop();

 private:
  // Only the thread that has the turn reads or changes the members that are marked "turn". It changes those
  // marked "both" with the mutex held too, so either is enough to read them.
  struct kept_stage {
    CUcontext context = nullptr;
    std::uint32_t device = 0;
    chunk_id record_id;
    std::shared_ptr<restored_stage> contents;  // turn
    std::size_t unbuilt_graphs = 0;            // turn
    // Turn. It is set when the record in `contents` is dropped, and has a bit for each device that is used.
    std::optional<std::uint64_t> devices_of_dropped_record;
  };

  struct saved_graph {
    kept_stage* stage = nullptr;
    const graph_entry* entry = nullptr;  // in the stage's list of graphs, which is never dropped
    CUgraphExec exec = nullptr;          // both
    bool is_withdrawn = false;           // both
    medusa::graph* decoded = nullptr;    // turn; it points into `decoded_` until the first attempt to build
    std::unique_ptr<partial_graph> partial;  // turn; a graph with NCCL calls has it until it is built
  };

  class builder_turn;

  [[nodiscard]] saved_graph* find(const std::string& key) const;
  [[nodiscard]] CUgraphExec exec_of(saved_graph& wanted);
  [[nodiscard]] bool launch_unbuilt(const saved_graph& wanted, CUstream stream, const char* cause);

  // The caller of these has the turn.
  CUgraphExec build(saved_graph& wanted);
  void try_to_build(saved_graph& wanted);
  void stop_reserving_for(const saved_graph& one);
  [[nodiscard]] std::shared_ptr<const restored_stage> with_record(const kept_stage& stage) const;
  void withdraw_if(const std::function<bool(const kept_stage&)>& is_gone);
  void drop_records(std::size_t stages);

  // The caller of these holds the mutex.
  void start_background_thread();
  [[nodiscard]] bool program_is_busy() const;
  [[nodiscard]] saved_graph* take_queued();
  void with_background_turn(std::unique_lock<std::mutex>& lock, const std::function<void()>& work);
  void tidy_up(std::unique_lock<std::mutex>& lock);

  void run_in_background();

  const chunk_source& chunks_;
  device_table& devices_;
  memory_manager& memory_;
  graph_builder builder_;          // turn
  bool has_logged_nodes_ = false;  // turn
  graph_memory_reserve reserve_;
  restored_values values_;

  mutable std::mutex mutex_;  // guards all that follows
  bool turn_is_taken_ = false;
  int waiting_for_turn_ = 0;  // counts the program's threads only
  std::condition_variable turn_is_free_;
  std::chrono::steady_clock::time_point last_call_;  // when the program last added a stage or had the turn

  bool has_thread_ = false;
  bool thread_is_idle_ = false;
  bool is_ready_ = false;                // release_host_memory has been called
  std::size_t stages_before_ready_ = 0;  // nobody else holds these stages any longer
  bool is_stopping_ = false;
  std::condition_variable has_news_;  // for the background thread
  std::condition_variable thread_has_ended_;

  // These two never shrink, so pointers into them stay valid.
  std::deque<kept_stage> stages_;
  std::deque<saved_graph> graphs_;
  std::unordered_map<std::string_view, saved_graph*> by_key_;  // without the withdrawn ones
  std::deque<saved_graph*> queue_;                             // for the background thread
  std::vector<std::vector<medusa::graph>> decoded_;            // graphs that were decoded ahead of time
  std::vector<std::pair<saved_graph*, std::set<ncclComm_t>>> with_collectives_;
  std::set<CUevent> events_;  // all that the stages use
};

}  // namespace medusa
