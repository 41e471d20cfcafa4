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

  // Starts the fixed range, once a GPU is known. Safe on several threads, as are the notes.
  void prepare_memory();
  [[nodiscard]] observations& seen() { return seen_; }
  void note_loaded(void* module_or_library);
  void note_freed(const allocation& freed);
  [[nodiscard]] other_threads& threads() { return threads_; }
  // For a buffer that the open stage is about to free, on the stage's thread.
  void scramble(const allocation& freed, CUstream stream);
  // The program goes on, so what it has freed was not part of its shutdown.
  void note_progress();
  // From now on no stage can be saved.
  void refuse_all(const std::string& reason);

  // Its owner serialises these.
  void begin_stage(const std::string& name, std::uint32_t number, const void* caller);
  // Null if recording has failed.
  [[nodiscard]] stage_recorder* open_stage() { return stage_ ? &*stage_ : nullptr; }
  // Null until a stage has begun, and if the command compares nothing.
  [[nodiscard]] witness* evidence() { return witness_ ? &*witness_ : nullptr; }
  void put_graph(const std::string& key, CUgraph graph, std::uint64_t instantiate_flags);
  void note_cache(const std::string& variable, bool was_filled);
  // Adds to the open stage's writes what its kernels have changed so far, if the command has asked for that.
  void repair();
  // Answers are given only under capture, so a restore needs no room for what they allocate.
  void stop_counting_memory();
  // Whether it was saved.
  [[nodiscard]] bool end_stage(bool succeeded, const digest& values);
  void ready();
  void at_exit();

 private:
  // A failure ends the recording, and the program carries on.
  void guarded(const std::function<void()>& work);
  void open_journal();
  void append(journal_entry entry);
  void append_memory_held();
  [[nodiscard]] stage_recorded finish_stage(bool succeeded, const range_set& written_by_others);

  process_state& process_;
  observations seen_;
  other_threads threads_;
  std::string folder_;
  std::once_flag memory_prepared_;
  std::optional<journal_writer> journal_;
  std::optional<recording_context> context_;
  std::map<std::uint32_t, std::string> objections_;  // the command's, by the number of the stage
  std::optional<witness> witness_;
  std::optional<stage_recorder> stage_;
  std::uint32_t number_ = 0;
  std::uint64_t capture_id_ = 0;
  std::vector<placement> placements_;
  std::vector<journal_entry> waiting_;  // until the machine is known, which the first entry names
  bool has_begun_ = false;
  bool has_failed_ = false;
  bool is_ready_ = false;
  bool counts_memory_ = true;

  std::mutex mutex_;  // for the rest
  std::string memory_failure_;
  std::string refusal_;
  std::map<std::uint64_t, std::string> graph_buffers_;
  std::vector<std::string> freed_;
  std::vector<journal_entry> notes_;  // from other threads
};

}  // namespace medusa
