// Finds what a stage's kernels left in buffers and globals that were there before it.
//
// Both starts of `medusa capture` write digests of those contents to their journals. The first ran
// the stages and the second skipped them, so a digest that differs shows such a leftover.
#pragma once

#include <map>
#include <span>

#include "runtime/process.hpp"
#include "serialization/journal.hpp"

namespace medusa {

class contents_audit {
 public:
  contents_audit(process_state& process, journal_writer& journal) : process_(process), journal_(journal) {}

  void watch_globals(const module_pointer& module, std::uint32_t device);
  // For a program that never calls medusa_ready. It keeps to a budget, since stages can be many.
  void after_stage(const std::string& name, std::uint32_t number, const memory_snapshot& at_begin);
  void at_ready();

 private:
  struct watched_module {
    std::string name;
    std::vector<global_variable> globals;
  };

  struct buffer {
    const allocation* live = nullptr;
    std::vector<range> parts;  // that are not scratch
  };

  void examine(const std::string& moment, std::uint64_t budget);
  [[nodiscard]] std::vector<buffer> choose_buffers(const memory_snapshot& memory, std::uint64_t budget) const;
  [[nodiscard]] bool are_close(const allocation& first, const allocation& second) const;
  void examine_neighbours(std::span<const buffer> neighbours, const std::vector<named_buffer>& names,
                          const std::string& moment);
  [[nodiscard]] std::vector<range> parts_of(const allocation& one) const;
  [[nodiscard]] digest digest_at(std::uint32_t device, range addresses, digest so_far);

  process_state& process_;
  journal_writer& journal_;
  std::map<std::pair<module_pointer, std::uint32_t>, watched_module> modules_;
  std::uint64_t newest_serial_ = 0;  // allocations up to this one were there before some stage
};

}  // namespace medusa
