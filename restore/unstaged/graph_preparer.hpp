// Prepares a process's recorded graphs on a background thread, and gives each to the program when that
// instantiates an identical one. Safe on several threads.
//
// The thread goes over the graphs in rounds. A graph is skipped until the program has loaded its images, set
// its kernels' attributes and allocated the buffers that it copies or fills.
//
// The `turn` is a lock that the thread holds while it works on one graph. A call of the program's that would
// invalidate a handle takes it too, and goes first. Take the turn before the mutex.
#pragma once

#include <condition_variable>
#include <thread>

#include "restore/reporting/report.hpp"
#include "restore/unstaged/early_code.hpp"
#include "restore/unstaged/handed_graphs.hpp"

namespace medusa {

// The result of one call of the program's that instantiates a graph.
struct claim {
  CUgraphExec exec = nullptr;  // null if the driver has to instantiate it
  stage_report report;
  bool spares_job = false;  // keep the graph that was recorded at this position: it may be asked for later
};

class graph_preparer {
 public:
  struct options {
    std::chrono::seconds patience{};  // how long the program may make no progress before all is released
    bool is_checking = false;         // every claim waits until nothing more can be prepared
    std::function<void()> on_end;     // called when the thread ends by itself, not by `end` or `stop`
  };

  // `queries` counts the program's calls of cuMemGetInfo and cuCtxSetLimit. All references must outlive this.
  graph_preparer(process_state& process, const chunk_source& chunks, const rank_record& rank,
                 handed_graphs& handed, const std::atomic<std::uint64_t>& queries, options chosen);

  [[nodiscard]] bool has_ended() const { return has_ended_; }
  [[nodiscard]] std::size_t recorded_graphs() const { return graph_jobs_.size(); }
  [[nodiscard]] early_code& code() { return code_; }
  // The device memory of prepared graphs that the program has not taken, which a normal start would have
  // free.
  [[nodiscard]] std::uint64_t held_bytes(CUcontext context) const;

  // Looks for a prepared graph that is identical to this one, and hands it over.
  [[nodiscard]] claim take(CUgraph graph, std::uint64_t flags);
  // Call it after `take`, once the program has its executable graph, whether prepared or not.
  void conclude(const claim& result);

  // The program has allocated or loaded something.
  void note_progress();
  void note_unmapped() { ++unmaps_; }
  // The program has changed a limit or a cache preference. Instantiating may depend on those, and a graph's
  // description does not include them, so all graphs are prepared again.
  void note_setting();
  // Call it before the driver unloads a module. `unlist` takes the module out of the module table.
  void unloading(void* module_or_library, const std::function<void()>& unlist);
  // Runs `end`, which may destroy the context, while nothing is being prepared. `end` returns whether it did.
  void ending_context(CUcontext context, const std::function<bool()>& end);

  // Releases all that the program has not taken, and prepares nothing more.
  void end();
  // Ends the thread, with no CUDA call.
  void stop();

 private:
  using clock = std::chrono::steady_clock;
  class turn;

  // One recorded graph to prepare, or the kernels of a graph that could not be saved.
  struct job {
    const stage_entry* entry = nullptr;
    std::size_t number = 0;  // of its graph, or of the one that follows

    // The turn guards these. The operands change only while the job has no prepared graph.
    std::optional<early_code::needs> needs;
    std::uint64_t queries = 0;
    std::uint32_t device = 0;
    std::optional<std::vector<std::uint64_t>> operands;
    int failures = 0;

    // The mutex guards these.
    bool is_settled = false;  // nothing more will be done for it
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

  // The turn guards these.
  early_code code_;
  source_builder builder_;
  std::map<std::uint32_t, std::pair<std::uint64_t, std::uint64_t>> memory_;  // free and total, by device
  bool polls_ = false;  // some graph waits for a change that wakes no thread, so rounds repeat on a timer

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
  std::vector<std::pair<prepared_graph, std::uint64_t>> trash_;  // graphs to destroy, with their sizes
  const job* instantiating_ = nullptr;
  bool has_news_ = true;
  bool is_in_round_ = false;
  clock::time_point last_progress_ = clock::now();
  std::thread thread_;
};

}  // namespace medusa
