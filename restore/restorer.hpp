// Decides, stage by stage and together with the other ranks, whether a start restores. The caller holds the
// API lock, except for the calls that are marked as safe on several threads.
#pragma once

#include "restore/archive/options.hpp"
#include "restore/archive/source.hpp"
#include "restore/checking_start.hpp"
#include "restore/graphs/executable_graphs.hpp"
#include "restore/ranks/collective_graph.hpp"
#include "restore/ranks/connections.hpp"
#include "restore/reporting/report.hpp"
#include "restore/reporting/timeline.hpp"
#include "restore/stages/checks.hpp"
#include "restore/stages/stage_applier.hpp"
#include "support/thread.hpp"

namespace medusa {

class restorer {
 public:
  restorer(process_state& process, restore_options options);

  // ---- Safe on several threads
  [[nodiscard]] archive_source& source() { return source_; }
  // Null until a stage has passed its checks.
  [[nodiscard]] executable_graphs* graphs() const { return graphs_; }
  // Whether a later stage may still restore, and so needs allocations and modules tracked.
  [[nodiscard]] bool is_active() const { return is_active_; }
  // Whether this is a checking start of `medusa capture`.
  [[nodiscard]] bool is_checking() const { return !options_.journal.empty(); }

  // ---- Under the API lock
  // Null except in a checking start, once a stage has begun.
  [[nodiscard]] witness* evidence() { return checking_ ? checking_->evidence() : nullptr; }

  // Call these before stage `number` begins. The first returns a value or condition that the stage put at
  // capture. The second makes the stage miss, for the program's own reason.
  [[nodiscard]] std::optional<std::string> preview_value(std::uint32_t number, const std::string& key);
  void fail_condition(const std::string& reason) { failed_condition_ = reason; }
  // Whether the host value of this name differed between capture's starts. A checking start notes that it
  // does.
  [[nodiscard]] bool is_noise(const std::string& name);

  // Returns the stage if it is restored, and null if it has to run.
  [[nodiscard]] const restored_stage* begin_stage(const std::string& name, std::uint32_t number);
  void set_restore_time(std::uint64_t microseconds) { report_.stages.back().microseconds = microseconds; }
  // Whether `end_stage` will look at the digest of the values that the open stage puts.
  [[nodiscard]] bool compares_values() const { return follows_capture() && !restored_; }
  [[nodiscard]] outcome end_stage(bool succeeded, const digest& values);
  void ready();
  void at_exit();
  // Writes the report of a start that an engine's plugin has left to the engine.
  void report_declined(cause_report cause);
  [[nodiscard]] std::string tally() const { return tally_of(report_, unusable_archive_); }

 private:
  // One rank's attempt at restoring one stage. Destroying `applier` before the commit undoes its work.
  struct attempt {
    ballot own;
    std::optional<miss> failure;
    std::optional<prepared_stage> prepared;
    std::optional<stage_applier> applier;
    std::vector<graph> collective_graphs;  // read before the vote, since reading can fail
    connection_plan connections;
    const char* why_it_runs = "it always runs on another rank";
  };

  void prepare(const std::string& name, std::uint32_t number, attempt& tried);
  void apply(attempt& tried, std::uint32_t number, std::optional<std::uint32_t> current);
  // Whether every stage so far has gone as recorded, and the open one was recorded too.
  [[nodiscard]] bool follows_capture() const {
    return !earlier_ && entry_ && report_.stages.size() <= recorded_stages_;
  }
  void check_inputs();
  [[nodiscard]] graph_witness* graphs_witness() {
    return evidence() != nullptr ? &evidence()->graphs() : nullptr;
  }
  void read_collective_graphs(attempt& tried);
  [[nodiscard]] outcome agree(const std::string& name, attempt& tried);
  void commit(const std::string& name, attempt& tried);
  [[nodiscard]] std::vector<collective_graph> issue_nccl_calls(const std::string& name, attempt& tried);
  void announce(const miss& failure);
  void deactivate();

  void finish_report();
  void write_report_file();

  process_state& process_;
  restore_options options_;
  archive_source source_;
  stage_checker checker_;
  code_cache code_cache_;

  std::atomic<executable_graphs*> graphs_ = nullptr;
  std::optional<executable_graphs> owned_graphs_;
  std::atomic<bool> is_active_;

  start_report report_;
  std::size_t reported_stages_ = 0;
  bool has_summarised_ = false;
  std::optional<miss> earlier_;           // why no further stage can restore
  std::optional<miss> unusable_archive_;  // found as the program asked for a condition
  bool earlier_is_announced_ = false;
  bool is_ready_ = false;
  std::size_t recorded_stages_ = SIZE_MAX;

  std::string failed_condition_;        // of the next stage
  std::vector<noisy_value> new_noise_;  // what a checking start has not yet told the command

  // Of the open stage.
  std::optional<stage_entry> entry_;
  std::shared_ptr<const restored_stage> restored_;
  std::optional<timeline_span> span_;
  std::uint64_t capture_id_ = 0;
  stopwatch clock_;

  std::optional<checking_start> checking_;
};

}  // namespace medusa
