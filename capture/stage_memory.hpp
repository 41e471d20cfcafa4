// Saves the memory side of a stage at its end: what it made, what it wrote, and what it depends on.
#pragma once

#include "capture/contents.hpp"
#include "capture/stage_setting.hpp"
#include "capture/write_log.hpp"

namespace medusa {

// A handle from the stage's own cuMemCreate.
struct created_memory {
  CUmemAllocationProp properties{};
  std::uint64_t size = 0;
  std::vector<range> mapped_at;
  bool is_plain = true;  // mapped once, whole, and never exported
};

// What the stage began with, and what its thread did.
struct memory_history {
  std::uint32_t stage_id = 0;
  std::shared_ptr<const memory_snapshot> at_begin;
  std::shared_ptr<const mapping_snapshot> mapped_at_begin;
  std::vector<ballot> ballots;
  const stage_setting* setting = nullptr;
  std::vector<created_memory> created;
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

  // Call once the GPUs have settled. Throws `unsaveable`.
  [[nodiscard]] saved_memory save(const write_log& writes);

 private:
  void save_allocations();
  void save_mappings();
  void save_copies(const std::vector<logged_copy>& copies);
  // Saves the start of `written` that lies in one buffer or global, and returns how long that is.
  [[nodiscard]] std::uint64_t save_written(range written);
  void save_clone(const logged_copy& clone);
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
  std::shared_ptr<const memory_snapshot> at_end_;
  std::shared_ptr<const mapping_snapshot> mapped_at_end_;

  std::set<std::pair<module_pointer, std::uint32_t>> examined_;  // for changed globals, each with its GPU
  saved_memory result_;
};

}  // namespace medusa
