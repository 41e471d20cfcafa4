// Compares the process with what a stage recorded. It changes nothing, and throws the first `miss`.
#pragma once

#include <set>

#include "restore/stages/stage_memo.hpp"
#include "serialization/chunks.hpp"

namespace medusa {

class stage_checker {
 public:
  explicit stage_checker(process_state& process) : process_(process) {}

  // `current` is the GPU whose context is current.
  void check(const chunk_source& chunks, const stage_record& stage, std::optional<std::uint32_t> current,
             const stage_memo::findings& recalled);
  // Call once the stage's memory is mapped, with a relaxed capture mode. `held_before` is what the program
  // held until then, and `graph_bytes` what this stage's graphs and all that are still unbuilt will take.
  void check_room(const stage_entry& entry, std::uint64_t held_before, std::uint64_t graph_bytes) const;

 private:
  void check_devices(const stage_record& stage) const;
  void check_config(const config_record& recorded) const;
  void check_names(const names_record& recorded) const;
  void check_files(const std::vector<file_record>& files);
  void check_library(const file_record& library) const;
  void check_dependency(const allocation_record& needed, const memory_snapshot& memory) const;

  process_state& process_;
  // What has matched already.
  std::tuple<std::uint64_t, chunk_id, chunk_id> declarations_;
  std::set<std::string> file_ids_;
};

}  // namespace medusa
