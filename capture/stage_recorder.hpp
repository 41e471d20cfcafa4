// Records one stage. Only the stage's thread calls it.
#pragma once

#include "capture/driver_state.hpp"
#include "capture/live_graph.hpp"
#include "capture/stage_memory.hpp"
#include "serialization/graph_store.hpp"
#include "support/thread.hpp"

namespace medusa {

// The state that the recorded stages of a process share.
struct recording_context {
  process_state& process;
  observations& seen;
  chunk_sink& chunks;
  graph_writer graphs{chunks};
  std::map<module_pointer, std::vector<blob>> images{};  // the images that have been saved
  std::map<std::string, file_record> files{};            // the files that have been identified, by path
  memory_baseline baseline{process.memory};
  declaration_recorder declared{process.declared, baseline, chunks};
};

struct recorded_stage {
  stage_entry entry;
  std::vector<std::string> warnings;
  std::map<std::uint64_t, std::string>
      graph_buffers;  // for each buffer's serial, the first node that uses it
  // Earlier device and pinned memory from which the stage copied bytes that it has saved. They are right only
  // in a start where this memory holds what it holds at the stage's end.
  std::vector<range> copy_sources;
  std::vector<range> pinned_copy_sources;
};

class stage_recorder {
 public:
  // `caller` is the code that began the stage.
  stage_recorder(recording_context& context, std::string name, std::uint32_t stage_id,
                 std::vector<ballot> ballots, const void* caller);

  // The stage cannot be saved, so it will always run. The first reason is kept.
  void refuse(const std::string& reason);
  // The stage could be saved, but skipping it would change what the program computes. It will always run too,
  // but recording goes on, and a capture does not fail for having only such stages. The first reason is kept.
  void must_run(const std::string& reason);
  // Runs Medusa's own work for a call of the program's. If the work throws, the stage is refused, and the
  // program's call is not affected. Once the stage is refused, this does nothing.
  void attempt(const std::function<void()>& work);

  void put_graph(const std::string& key, CUgraph handle, std::uint64_t instantiate_flags);
  void put_value(const std::string& key, std::string_view bytes);
  void put_condition(const std::string& key, std::string_view bytes);
  // A put fails if its key is taken. A program that ignores the status goes on with what it put last, while a
  // restore would give it what it put first. So these two make the stage run if the two differ.
  void put_graph_again(const std::string& key, CUgraph handle, std::uint64_t instantiate_flags);
  void put_bytes_again(const std::string& key, std::string_view bytes);
  // A graph that changes between its put and its instantiation is no longer what a restore would give.
  void note_graph_edited() { ++graph_edits_; }
  void note_instantiated(CUgraph handle);
  void note_graph_destroyed(CUgraph handle);
  void set_time(std::uint64_t microseconds) { stated_microseconds_ = microseconds; }
  void note_name(const named_buffer& named) { record_.new_names.push_back(named); }
  void note_write(const written_box& box);
  void note_gone(range addresses) { writes_.forget_copies_into(addresses); }
  void note_attribute(CUfunction function, CUkernel kernel, CUcontext context,
                      std::optional<CUfunc_cache> preference);
  void note_free_memory_query() { result_.entry.memory.asked_for_free = true; }
  void note_created(CUmemGenericAllocationHandle handle, std::uint64_t size,
                    const CUmemAllocationProp& properties);
  void note_mapped(CUmemGenericAllocationHandle handle, range addresses);
  void note_exported(CUmemGenericAllocationHandle handle);
  void note_released(CUmemGenericAllocationHandle handle) { created_.erase(handle); }
  // The stage has given the GPU access to addresses that the program had already.
  void note_attached(std::uint64_t address) { attached_.push_back(address); }
  [[nodiscard]] collective_log& collectives() { return collectives_; }

  // The three functions below serve cuMemAllocAsync and cuMemFreeAsync during a stream capture, whose id is
  // `capture`. Freed memory may be allocated again on the same stream. Memory is scratch while it is freed,
  // if the stream capture that first allocated it has freed it.
  void note_graph_memory(std::uint64_t capture, range allocated);
  void keep_for_reuse(std::uint64_t capture, CUstream stream, const allocation& freed);
  [[nodiscard]] std::uint64_t reuse(std::uint64_t capture, CUstream stream, std::uint64_t size);

  // These two serve medusa_list_memory. Both return nothing once the stage is refused.
  [[nodiscard]] std::vector<range> memory_used();
  [[nodiscard]] std::vector<range> memory_allocated();
  [[nodiscard]] const write_log& writes() const { return writes_; }
  [[nodiscard]] const stage_record& record() const { return record_; }
  [[nodiscard]] recorded_stage finish(bool succeeded);

 private:
  struct put_graph_state {
    std::size_t number = 0;   // its index in the record
    std::uint64_t edits = 0;  // the value of `graph_edits_` when it was put
    std::pair<std::size_t, std::size_t> nodes_and_edges;
  };

  void begin(const void* caller);
  void save();
  // Like `attempt`, but a failure calls `must_run` and not `refuse`.
  void attempt_or_run(const std::function<void()>& work);
  [[nodiscard]] bool is_saved_as(CUgraph handle, const graph_entry& entry);
  void look_for_lasting_effects();
  void note_pointers_in(range written);
  void add_file(const std::string& path);

  recording_context& context_;
  process_state& process_;
  recorded_stage result_;
  stage_record record_;
  memory_history history_;
  std::string objection_;  // the first reason that `must_run` was given
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<created_memory>> created_;
  std::multimap<std::tuple<std::uint64_t, CUstream, std::uint64_t>, std::uint64_t> reusable_;
  std::map<std::uint64_t, std::uint64_t> allocating_captures_;  // by the address of stream-ordered memory
  std::map<std::string, digest> bytes_put_;
  std::map<CUgraph, put_graph_state> graphs_put_;
  std::map<CUgraph, std::string> graphs_changed_;  // since they were last put, with the key of that put
  std::uint64_t graph_edits_ = 0;
  std::vector<std::uint64_t> attached_;
  std::optional<driver_state> state_at_begin_;
  collective_log collectives_;
  write_log writes_;
  std::optional<stage_tables> tables_;
  std::optional<pointer_finder> pointers_;
  std::optional<live_graph_reader> reader_;
  stopwatch clock_;
  std::uint64_t own_microseconds_ = 0;
  std::optional<std::uint64_t> stated_microseconds_;
};

}  // namespace medusa
