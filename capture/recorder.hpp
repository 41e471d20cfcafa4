// Records a process's stages into its journal, for `medusa capture`.
#pragma once

#include "capture/other_threads.hpp"
#include "capture/stage_recorder.hpp"
#include "evidence/witness.hpp"

namespace medusa {

class recorder {
 public:
  recorder(process_state& process, std::string journal_folder)
      : process_(process), seen_(process), folder_(std::move(journal_folder)) {}

  // ---- Safe on several threads
  // Starts the fixed range. Call it with a GPU known.
  void prepare_memory();
  [[nodiscard]] observations& seen() { return seen_; }
  void note_loaded(void* module_or_library);
  void note_freed(const allocation& freed);
  [[nodiscard]] other_threads& threads() { return threads_; }
  // Overwrites a buffer that the open stage is about to free with random bytes. Call it on the stage's
  // thread. `stream` is null unless the buffer is freed in stream order.
  void scramble(const allocation& freed, CUstream stream);
  // The program is still starting. So the buffers that it has freed were not freed by its shutdown, and those
  // that saved graphs use deserve a warning.
  void note_progress();
  // From now on no stage can be saved.
  void refuse_all(const std::string& reason);

  // ---- The caller holds the API lock
  // Under `medusa verify`, returns the archive's condition `key` for the stage with this number.
  [[nodiscard]] std::optional<std::string> condition(std::uint32_t number, const std::string& key);
  // Under `medusa verify`, returns whether the archive has `name` as noise.
  [[nodiscard]] bool is_noise(const std::string& name);
  void begin_stage(const std::string& name, std::uint32_t number, const void* caller);
  // Null if no stage is open, or if recording has failed.
  [[nodiscard]] stage_recorder* open_stage() { return stage_ ? &*stage_ : nullptr; }
  // Null until a stage has begun, and if the command compares nothing.
  [[nodiscard]] witness* evidence() { return witness_ ? &*witness_ : nullptr; }
  // Keeps why the program has a stage always run. An engine's plugin declines that way, before any GPU is
  // used.
  void note_refusal(const std::string& reason) { stage_refusal_ = reason; }
  void put_graph(const std::string& key, CUgraph graph, std::uint64_t instantiate_flags);
  void note_cache(const std::string& variable, bool was_filled);
  // If the command has asked for a repair, adds the memory that the open stage's kernels have changed so far
  // to what the stage saves.
  void repair();
  // Stops counting the program's peak memory. Answers are computed only under `medusa capture`, so a restored
  // start needs no room for what they allocate.
  void stop_counting_memory();
  // Returns whether the stage was saved.
  [[nodiscard]] bool end_stage(bool succeeded, const digest& values);
  void ready();
  void at_exit();

 private:
  // Runs `work`. A failure ends the recording and is reported to the command, and the program carries on.
  void guarded(const std::function<void()>& work);
  [[nodiscard]] const evidence_plan& plan();
  void open_journal();
  void append(journal_entry entry);
  void append_memory_held();
  [[nodiscard]] stage_recorded finish_stage(bool succeeded, const range_set& written_by_others);

  process_state& process_;
  observations seen_;
  other_threads threads_;
  std::string folder_;
  std::optional<evidence_plan> plan_;
  std::once_flag memory_prepared_;
  std::optional<journal_writer> journal_;
  std::optional<recording_context> context_;
  std::map<std::uint32_t, std::string> objections_;  // why the command wants a stage to run, by its number
  std::optional<witness> witness_;
  std::optional<stage_recorder> stage_;
  std::uint32_t number_ = 0;
  std::uint64_t capture_id_ = 0;
  std::vector<placement> placements_;
  std::vector<journal_entry> waiting_;  // held back until the GPU is known, which the first entry names
  std::string stage_refusal_;
  bool has_begun_ = false;
  bool has_failed_ = false;
  bool is_ready_ = false;
  bool counts_memory_ = true;

  std::mutex mutex_;  // guards the members below
  std::string memory_failure_;
  std::string refusal_;
  std::map<std::uint64_t, std::string>
      graph_buffers_;                 // by an allocation's serial, the first node that uses it
  std::vector<std::string> freed_;    // warnings that wait for `note_progress`
  std::vector<journal_entry> notes_;  // entries from any thread, which the next `append` writes
};

}  // namespace medusa
