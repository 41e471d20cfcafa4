// Prepares graphs for a process that has made no Medusa call, under `medusa run`. This class is the folder's
// whole interface, with `handed_graphs`. Safe on several threads.
//
// It finds the process in the archive, has a `graph_preparer` build its graphs, and reports how that went.
// With an archive of stages, or once the program has called the C API, it prints nothing and only makes the
// program's calls.
#pragma once

#include "restore/archive/options.hpp"
#include "restore/archive/source.hpp"
#include "restore/unstaged/graph_preparer.hpp"
#include "runtime/graphs/instantiation.hpp"
#include "serialization/journal.hpp"

namespace medusa {

class unstaged_start {
 public:
  unstaged_start(process_state& process, archive_source& source, restore_options options)
      : process_(process), source_(source), options_(std::move(options)) {}

  // Starts preparing graphs. Call it with a GPU known, once the archive source has been prepared.
  void prepare();
  // The program has called the C API, so this releases all that was prepared and prepares no more.
  void withdraw();
  // Whether preparing has begun and ended, so that new allocations and modules need no tracking.
  [[nodiscard]] bool is_over() const { return preparer_ != nullptr && preparer() == nullptr; }
  // The device memory that unclaimed graphs hold in the current context.
  [[nodiscard]] std::uint64_t held_bytes() const;
  [[nodiscard]] handed_graphs& handed() { return handed_; }

  // ---- What the program has done, which may let a graph be prepared, or make a prepared one stale
  void note_progress();  // it has allocated or mapped memory
  void note_unmapped();
  void note_free_memory_query();
  void note_limit(CUlimit limit, std::size_t value);
  // `owner` is a function, a kernel or a context. `device` matters only for a kernel.
  void note_cache_config(const void* owner, CUdevice device, CUfunc_cache config);
  // It has got a module that was loaded early.
  void note_adopted(void* module_or_library);

  // ---- These make a call of the program's, and keep the background thread out of its way
  // Gives the program a prepared graph, or else makes the call.
  CUresult instantiate(const instantiation& wanted, const std::function<CUresult()>& call);
  // If the call runs out of device memory, this releases all unclaimed graphs and makes it again.
  CUresult with_room(const std::function<CUresult()>& call);
  CUresult load_module(const std::function<CUresult()>& load);
  // `unlist` takes the module out of the module table. The driver may unload it once this has returned.
  void unload_module(void* module_or_library, const std::function<void()>& unlist);
  // `end` may destroy the context, and returns whether it did.
  void end_context(CUcontext context, const std::function<bool()>& end);

 private:
  // Null unless graphs are being prepared.
  [[nodiscard]] graph_preparer* preparer() const;
  void give_way();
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
