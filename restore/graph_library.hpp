// The graphs and values of restored stages. Safe on several threads.
//
// A background thread builds the graphs in their recorded order. Instantiation does not scale across
// threads, so one graph is built at a time, and a thread that asks for an unbuilt one goes next.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <set>
#include <thread>
#include <unordered_map>

#include "restore/graph_builder.hpp"

namespace medusa {

// The device memory that an executable graph takes, roughly.
[[nodiscard]] constexpr std::uint64_t graph_bytes(std::uint64_t nodes) { return nodes * 3072; }

// A graph with NCCL calls, which is built before its stage is added.
struct collective_exec {
  CUgraphExec exec = nullptr;
  std::set<ncclComm_t> communicators;
};

class graph_library {
 public:
  graph_library(const chunk_source& chunks, device_table& devices) : builder_(chunks, devices) {}

  // `built` has an entry for each of the stage's graphs, which is null unless it is built already.
  void add(const std::shared_ptr<const restored_stage>& stage, const std::vector<collective_exec>& built);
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
    std::shared_ptr<const restored_stage> stage;
    const graph_entry* entry = nullptr;
    CUgraphExec exec = nullptr;
    bool withdrawn = false;
    bool is_queued = false;  // until the background thread has tried it
  };

  class builder_turn;
  [[nodiscard]] std::shared_ptr<job> find(const std::string& key) const;
  CUgraphExec build(job& wanted);
  void withdraw_if(const std::function<bool(const restored_stage&)>& is_gone);
  void wait_if_imminent(const job& wanted);
  void run_in_background();
  void finish_first();

  graph_builder builder_;  // for whoever has the turn

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool turn_is_taken_ = false;
  int waiting_for_turn_ = 0;
  bool stopping_ = false;
  std::unordered_map<std::string, std::shared_ptr<job>> graphs_;
  std::unordered_map<std::string, std::pair<const restored_stage*, std::string_view>> values_;
  std::vector<std::shared_ptr<const restored_stage>> stages_;
  std::deque<std::shared_ptr<job>> queue_;  // the first stays while it is being built
  std::vector<std::pair<std::shared_ptr<job>, std::set<ncclComm_t>>> with_collectives_;
  std::map<CUcontext, std::uint64_t> unbuilt_nodes_;
  std::set<CUevent> events_;
  std::thread thread_;
};

}  // namespace medusa
