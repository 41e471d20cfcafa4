// A start, under `medusa run`, of a process that has made no Medusa call. Safe on several threads.
//
// It finds the process in the archive, has its graphs prepared, and tells how that went. With an archive
// of stages, or from the first call of the C API, it does nothing and says nothing.
#pragma once

#include "restore/restorer.hpp"
#include "restore/unstaged/graph_preparer.hpp"
#include "serialization/journal.hpp"

namespace medusa {

// A call that instantiates a graph.
struct instantiation {
  CUgraphExec* exec = nullptr;
  CUgraph graph = nullptr;
  std::uint64_t flags = 0;
  CUstream upload_stream = nullptr;  // null if the call takes none
};

class unstaged_start {
 public:
  unstaged_start(process_state& process, archive_source& source, restore_options options)
      : process_(process), source_(source), options_(std::move(options)) {}

  // Call with a GPU known, once the source is prepared.
  void prepare();
  // Null unless graphs are being prepared.
  [[nodiscard]] graph_preparer* preparer() const;
  // Whether the process has been through its recorded graphs, so that nothing more needs tracking.
  [[nodiscard]] bool is_over() const { return preparer_ != nullptr && preparer() == nullptr; }
  [[nodiscard]] handed_graphs& handed() { return handed_; }
  void note_free_memory_query();
  void note_limit(CUlimit limit, std::size_t value);
  // `owner` is a function, kernel or context, and `device` a kernel's.
  void note_cache_config(const void* owner, CUdevice device, CUfunc_cache config);

  // Gives the program a prepared graph, or else calls `as_usual`.
  CUresult instantiate(const instantiation& call, const std::function<CUresult()>& as_usual);
  // The program has run out of memory, so all that it has not taken is released.
  void give_way();
  // The program calls the C API.
  void withdraw();

 private:
  void begin(const archive& file);
  void note_setting(const void* owner, int which, std::uint64_t value);
  void examine_archive();
  void announce();
  void add(stage_report graph);
  void tell_command(const stage_report& graph);
  void finish_report();
  void stop_at_exit();

  process_state& process_;
  archive_source& source_;
  restore_options options_;
  handed_graphs handed_;
  std::atomic<std::uint64_t> queries_ = 0;
  std::atomic<bool> is_prepared_ = false;
  std::atomic<bool> is_silent_ = false;
  std::atomic<graph_preparer*> preparer_ = nullptr;

  std::mutex settings_mutex_;
  std::map<std::pair<const void*, int>, std::uint64_t> settings_;

  std::mutex mutex_;
  std::optional<graph_preparer> owned_preparer_;
  std::optional<miss> failure_;
  bool is_examined_ = false;
  bool is_announced_ = false;
  bool has_summarised_ = false;
  start_report report_;
  std::size_t reported_graphs_ = 0;
  std::optional<journal_writer> journal_;
};

}  // namespace medusa
