// Records the graphs that a program with no Medusa calls instantiates. Safe on several threads.
// serialization/unstaged.hpp says how they are stored. No failure in here reaches the program.
#pragma once

#include <atomic>

#include "capture/recorder.hpp"

namespace medusa {

class graph_recorder {
 public:
  graph_recorder(process_state& process, recorder& stages, const std::string& journal_folder);

  // The program has instantiated this graph, which took `microseconds`.
  void record(CUgraph handle, std::uint64_t flags, std::uint64_t microseconds);
  void note_loaded(void* module_or_library);
  // These two report calls of cuMemGetInfo and of cuCtxSetLimit.
  void note_free_memory(std::uint64_t bytes);
  void note_limit();
  // Discards all that has been recorded here, because the program has called the C API and so has stages.
  void withdraw();

 private:
  struct draft;
  void begin_journal();
  [[nodiscard]] bool has_room();
  void append(CUgraph handle, std::uint64_t flags, std::uint64_t microseconds);
  void save_graph(CUgraph handle, std::uint64_t flags, stage_entry& entry);
  void save_kernels(CUgraph handle);
  [[nodiscard]] chunk_id save(draft& drafted);
  void find_sizing_query();

  process_state& process_;
  recorder& stages_;
  std::string folder_;
  std::atomic<bool> has_ended_ = false;

  std::mutex mutex_;
  std::optional<journal_writer> journal_;
  std::optional<recording_context> context_;
  config_record identity_;
  file_record program_;
  std::uint64_t graphs_ = 0;
  std::uint64_t nodes_ = 0;
  // The modules that were loaded after the first allocation. A later start can load those ahead of the
  // program.
  std::set<module_pointer> loaded_late_;

  // A program may size a buffer by the free memory, so a later start must load nothing before that query. A
  // query counts as such once the program has allocated an eighth of the answer. This maps the amount that
  // the program then holds to the query's number.
  std::map<std::uint64_t, std::uint64_t> open_queries_;
  std::uint64_t queries_ = 0;       // counts the calls of cuMemGetInfo and cuCtxSetLimit
  std::uint64_t sizing_query_ = 0;  // the last of those calls that a later start must wait for
};

}  // namespace medusa
