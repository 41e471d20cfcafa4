// Saves a stage's effects on memory, at the stage's end: what it allocated, what it wrote, and which earlier
// buffers it depends on. The work is in proportion to those, and not to all the memory of the process.
#pragma once

#include "capture/contents.hpp"
#include "capture/declaration_recorder.hpp"
#include "capture/write_log.hpp"

namespace medusa {

// Physical memory from the stage's own cuMemCreate.
struct created_memory {
  CUmemAllocationProp properties{};
  std::uint64_t size = 0;
  bool was_mapped = false;
  bool is_plain = true;  // it is mapped once, whole, and never exported
};

// What the stage began with, and what its thread did.
struct memory_history {
  std::uint32_t stage_id = 0;
  std::vector<ballot> ballots;
  const memory_baseline& at_begin;
  const declaration_recorder& declared_at_begin;
  std::uint64_t newest_mapping_at_begin = 0;  // a serial
  // The stage's own memory that it has last mapped at each address, or null for memory from before the stage.
  std::map<std::uint64_t, std::shared_ptr<const created_memory>> mapped{};
};

struct saved_memory {
  std::vector<std::string> warnings;
  // Earlier device and pinned memory from which saved bytes were copied.
  range_set copy_sources;
  range_set pinned_copy_sources;
};

class stage_memory_saver {
 public:
  stage_memory_saver(process_state& process, observations& seen, stage_tables& tables,
                     pointer_finder& pointers, chunk_sink& chunks, const memory_history& history,
                     stage_record& record, objector object);

  // Call once all work on the GPUs has finished. Throws `unsaveable`.
  [[nodiscard]] saved_memory save(const write_log& writes);

 private:
  void save_copies(const std::vector<logged_copy>& copies);
  void save_clones(const std::vector<logged_copy>& clones);
  [[nodiscard]] std::optional<memory_row> clone_target(range target);
  void save_own_contents(const std::function<bool(const allocation&)>& is_wanted);
  void save_mappings();
  void save_written(const std::vector<range>& written);
  // Takes the start of `written` that lies in one buffer or global, adds it to `rows` if it has to be saved,
  // and returns its length.
  [[nodiscard]] std::uint64_t take_written(range written, std::vector<row_to_save>& rows);
  void save_fresh_globals();
  void save_changed_globals(const module_pointer& module, std::uint32_t device);
  void save_other_fresh_globals();
  void save_graph_memory();
  void list_copy_sources(const write_log& writes);
  void add_copy_source(range source, const write_log& writes);
  void list_allocations();
  void save_dependencies();
  [[nodiscard]] std::vector<range> mappings_used(const buffer_use& use) const;
  void warn_of_races();
  [[nodiscard]] allocation_record named(allocation_record record) const;

  process_state& process_;
  observations& seen_;
  stage_tables& tables_;
  pointer_finder& pointers_;

  const memory_history& history_;
  stage_record& record_;
  objector object_;
  contents_saver contents_;
  row_locator locate_;
  std::vector<allocation> own_allocations_;  // sorted by address
  std::vector<mapping> own_mappings_;        // sorted by address
  range_set mapped_since_begin_;             // by any thread

  std::set<std::pair<module_pointer, std::uint32_t>> examined_;  // for changed globals, each with its GPU
  saved_memory result_;
};

}  // namespace medusa
