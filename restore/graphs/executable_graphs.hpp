// The graphs and values of restored stages. Safe on several threads.
//
// A background thread builds the graphs in their recorded order. Instantiation does not scale across
// threads, so one graph is built at a time, and a thread that asks for an unbuilt one goes next.
// The driver serves one thread at a time too. So while the program restores stages or asks for unbuilt
// graphs with no pause in between, the background thread would only hold it up, and stands back.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <set>
#include <thread>
#include <unordered_map>

#include "restore/graphs/graph_builder.hpp"

namespace medusa {

// The device memory that an executable graph takes, roughly.
[[nodiscard]] constexpr std::uint64_t graph_bytes(std::uint64_t nodes) { return nodes * 3072; }

// A graph with NCCL calls, which is built before its stage is added.
struct collective_exec {
  CUgraphExec exec = nullptr;
  std::set<ncclComm_t> communicators;
};

class executable_graphs {
 public:
  executable_graphs(const chunk_source& chunks, device_table& devices, graph_witness* witness = nullptr)
      : builder_(chunks, devices, witness) {}

  // `built` is empty, or has an entry for each of the stage's graphs, which is null unless it is built
  // already. `decoded` holds any number of its first graphs, and `reader` what the others share.
  void add(const std::shared_ptr<const restored_stage>& stage, const std::vector<collective_exec>& built,
           std::vector<medusa::graph> decoded = {}, std::optional<graph_reader> reader = {});
  // Its keys are no longer found. What has been handed out stays valid.
  void withdraw(const restored_stage& stage);

  // The program destroys an event, which the builder must not hand to the driver afterwards.
  void withdraw_users_of(CUevent event);
  // NCCL does not let go of a communicator while a graph that uses it exists, so this destroys them.
  void destroy_graphs_of(ncclComm_t communicator);

  // Null or nothing for an unknown key. The graphs' getters throw if the driver refuses.
  [[nodiscard]] CUgraphExec graph(const std::string& key);
  [[nodiscard]] CUgraph copy(const std::string& key);
  [[nodiscard]] std::optional<std::string_view> value(const std::string& key) const;
  [[nodiscard]] std::uint64_t unbuilt_bytes(CUcontext context) const;

  // Runs a call that may destroy a context, while nothing is being built. It returns that context's
  // device if it did.
  void while_idle(const std::function<std::optional<std::uint32_t>()>& call);
  // Ends the background thread, with no CUDA call.
  void stop();

 private:
  struct job {
    const restored_stage* stage = nullptr;
    const graph_entry* entry = nullptr;
    CUgraphExec exec = nullptr;
    medusa::graph* decoded = nullptr;  // null once the background thread has passed it
    bool withdrawn = false;
  };

  class builder_turn;
  [[nodiscard]] job* find(const std::string& key) const;
  CUgraphExec build(job& wanted);
  void withdraw_if(const std::function<bool(const restored_stage&)>& is_gone);
  void run_in_background();
  [[nodiscard]] bool program_is_busy() const;
  void work_in_background(std::unique_lock<std::mutex>& lock, job* next);
  void finish_first();

  graph_builder builder_;  // for whoever has the turn

  mutable std::mutex mutex_;
  std::condition_variable turn_is_free_;
  std::condition_variable has_news_;  // for the background thread
  std::chrono::steady_clock::time_point last_call_;
  bool background_is_idle_ = false;
  bool turn_is_taken_ = false;
  int waiting_for_turn_ = 0;
  bool stopping_ = false;
  std::deque<job> jobs_;  // never shrinks, so pointers stay valid
  // The keys lie in the stages' records.
  std::unordered_map<std::string_view, job*> graphs_;
  std::unordered_map<std::string_view, std::pair<const restored_stage*, std::string_view>> values_;
  std::vector<std::shared_ptr<const restored_stage>> stages_;
  std::vector<std::vector<medusa::graph>> decoded_;
  std::deque<job*> queue_;  // the first stays while it is being built
  std::vector<std::pair<job*, std::set<ncclComm_t>>> with_collectives_;
  std::map<CUcontext, std::uint64_t> unbuilt_nodes_;
  std::set<CUevent> events_;
  std::thread thread_;
};

}  // namespace medusa
