// Prepares a process's recorded graphs on a thread of its own, and gives each to the program in place of
// an identical one. Safe on several threads.
//
// The thread goes over the graphs in rounds. A graph waits until the program has loaded its images, set its
// kernels' attributes and allocated what it copies or fills. Whatever would make a handle invalid takes the
// `turn`, which the thread holds while it works on one graph. The turn comes before the mutex.
#pragma once

#include <condition_variable>
#include <thread>

#include "restore/reporting/report.hpp"
#include "restore/unstaged/early_code.hpp"
#include "restore/unstaged/handed_graphs.hpp"

namespace medusa {

// What became of one call that instantiates a graph.
struct claim {
  CUgraphExec exec = nullptr;  // null if the driver has to instantiate it
  stage_report report;
  bool spares_job = false;  // the recorded graph in its place may yet be asked for
};

class graph_preparer {
 public:
  struct options {
    std::chrono::seconds patience{};  // with no sign of progress, before all is released
    bool is_checking = false;         // every claim waits until nothing more can be prepared
    std::function<void()> on_end;     // unless `end` or `stop` was called
  };

  // `queries` counts the program's calls of cuMemGetInfo and cuCtxSetLimit. The references outlive it.
  graph_preparer(process_state& process, const chunk_source& chunks, const rank_record& rank,
                 handed_graphs& handed, const std::atomic<std::uint64_t>& queries, options chosen);

  [[nodiscard]] bool has_ended() const { return has_ended_; }
  [[nodiscard]] std::size_t recorded_graphs() const { return graph_jobs_.size(); }
  [[nodiscard]] early_code& code() { return code_; }
  // Device memory in graphs that a normal start would not have yet.
  [[nodiscard]] std::uint64_t held_bytes(CUcontext context) const;

  [[nodiscard]] claim take(CUgraph graph, std::uint64_t flags);
  // The program has got an executable graph, one way or the other.
  void conclude(const claim& result);

  // The program has allocated or loaded something.
  void note_progress();
  void note_unmapped() { ++unmaps_; }
  // It has changed something that instantiating may depend on, and that no description holds.
  void note_setting();
  // Call before the driver unloads it. `unlist` takes it out of the module table.
  void unloading(void* module_or_library, const std::function<void()>& unlist);
  // Runs a call of the program's while nothing is being prepared. `end` says whether the context is gone.
  void ending_context(CUcontext context, const std::function<bool()>& end);

  // Releases all that the program has not taken, and prepares nothing more.
  void end();
  // Ends the thread, with no CUDA call.
  void stop();

 private:
  using clock = std::chrono::steady_clock;
  class turn;

  struct job {
    const stage_entry* entry = nullptr;
    std::size_t number = 0;  // of its graph, or of the one that follows

    // These belong to the turn. The operands change only while nothing is prepared.
    std::optional<early_code::needs> needs;
    std::uint64_t queries = 0;
    std::uint32_t device = 0;
    std::optional<std::vector<std::uint64_t>> operands;
    int failures = 0;

    // These belong to the mutex.
    bool is_settled = false;
    std::string obstacle = "the program got to it first";
    std::optional<prepared_graph> prepared;
    std::vector<std::uint64_t> stamp;  // of the settings and operands when it was prepared
  };

  void run();
  [[nodiscard]] bool wait_for_round();
  void work_on(job& one);
  [[nodiscard]] const char* advance(job& one);
  [[nodiscard]] const char* build(job& one, std::optional<stage_record> record);
  [[nodiscard]] std::optional<std::vector<std::uint64_t>> stamp_of(const job& one) const;
  [[nodiscard]] bool has_room(std::uint32_t device, std::uint64_t bytes);
  void drop_stale();
  void drop_if(const std::function<bool(const job&)>& is_unwanted);
  void empty_trash();

  // The caller of these holds the mutex.
  [[nodiscard]] prepared_graph remove_prepared(job& one);
  void discard(job& one);
  void settle(job& one);
  [[nodiscard]] bool is_futile() const;
  [[nodiscard]] std::optional<graph_description> describe(CUgraph graph, std::uint64_t flags,
                                                          std::unique_lock<std::mutex>& lock) const;
  [[nodiscard]] job* find_identical(const graph_description& live);
  void explain(claim& result, const job* expected, const graph_description* live) const;

  process_state& process_;
  const chunk_source& chunks_;
  handed_graphs& handed_;
  const std::atomic<std::uint64_t>& queries_;
  options options_;
  std::atomic<bool> has_ended_ = false;
  std::atomic<std::uint64_t> unmaps_ = 0;
  std::atomic<std::uint64_t> settings_ = 0;

  // These belong to the turn.
  early_code code_;
  source_builder builder_;
  std::map<std::uint32_t, std::pair<std::uint64_t, std::uint64_t>> memory_;  // free and total, by device
  bool polls_ = false;  // some graph waits for a thing of which no hook tells

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool turn_is_taken_ = false;
  int waiting_for_turn_ = 0;
  std::vector<job> jobs_;                // never resized
  std::vector<std::size_t> graph_jobs_;  // by the graph's number
  std::size_t unsettled_ = 0;
  std::size_t instantiated_ = 0;
  std::size_t changed_in_a_row_ = 0;
  std::multimap<digest, std::size_t> prepared_;
  std::set<digest> ever_prepared_;  // the steps of their descriptions
  std::map<CUcontext, std::uint64_t> held_;
  std::vector<std::pair<prepared_graph, std::uint64_t>> trash_;  // with their bytes
  const job* instantiating_ = nullptr;
  bool has_news_ = true;
  bool is_in_round_ = false;
  clock::time_point last_progress_ = clock::now();
  std::thread thread_;
};

}  // namespace medusa
