// Compares the process with what a stage recorded. The checks change nothing in the process, and throw a
// `miss` for the first difference.
#pragma once

#include <set>

#include "restore/archive/prepared_stage.hpp"
#include "restore/stages/declaration_checks.hpp"
#include "runtime/memory/memory_baseline.hpp"
#include "runtime/process.hpp"

namespace medusa {

class stage_checker {
 public:
  explicit stage_checker(process_state& process)
      : process_(process), baseline_(process.memory), declarations_(process.declared) {}

  // `current` is the GPU whose context is current. If the stage's code is cached, its devices and files have
  // matched already.
  void check(const chunk_source& chunks, const prepared_stage& prepared, std::optional<std::uint32_t> current,
             bool is_code_cached);
  // Checks that enough device memory is free. Call it once the stage's memory is mapped, with a relaxed
  // stream capture mode. `held_before` is what the program held until then, and `graph_bytes` is what this
  // stage's graphs and all other unbuilt graphs will take beyond what is reserved for them.
  void check_room(const stage_entry& entry, std::uint64_t held_before, std::uint64_t graph_bytes) const;

 private:
  void check_devices(const stage_record& stage) const;
  void check_files(const std::vector<file_record>& files) const;
  void check_library(const file_record& library) const;
  void check_dependencies(const prepared_stage& prepared);
  void check_allocation(const allocation_record& needed) const;

  process_state& process_;
  memory_baseline baseline_;
  declaration_checker declarations_;
  // The digests of the lists of dependencies that have matched since an allocation last came or went.
  std::set<digest> live_dependencies_;
};

}  // namespace medusa
