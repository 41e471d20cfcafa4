// What the program has mapped into its own address reservations with cuMemMap. Safe on several threads.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "runtime/memory/memory.hpp"

namespace medusa {

struct mapping {
  range addresses;
  std::uint32_t stage_id = 0;
  std::uint64_t serial = 0;  // numbers the process's mappings from 1, as they are made
  bool is_multicast =
      false;  // only multimem instructions may use it, so Medusa must neither read nor write it
};

class mapping_table {
 public:
  explicit mapping_table(memory_manager& memory) : memory_(memory) {}

  // The driver does not say whether a handle is a multicast object's, so the hooks do.
  void note_multicast(CUmemGenericAllocationHandle handle);
  void note_retained(CUmemGenericAllocationHandle handle, std::uint64_t mapped_address);
  void note_released(CUmemGenericAllocationHandle handle);

  void add(range addresses, std::uint32_t stage_id, CUmemGenericAllocationHandle handle = 0);
  // Returns the mappings that were there.
  std::vector<mapping> remove(range addresses);

  // The mapping that holds this address.
  [[nodiscard]] std::optional<mapping> find(std::uint64_t address) const;
  // The mappings that overlap these addresses, sorted by address.
  [[nodiscard]] std::vector<mapping> inside(range addresses) const;
  [[nodiscard]] bool covers(range addresses) const;
  // The addresses of the mapping that holds `address`, together with all that adjoin it without a gap.
  [[nodiscard]] range run_at(std::uint64_t address) const;

  [[nodiscard]] std::uint64_t newest_serial() const;
  // The mappings with a higher serial, oldest first.
  [[nodiscard]] std::vector<mapping> newer_than(std::uint64_t serial) const;

 private:
  memory_manager& memory_;
  mutable std::mutex mutex_;
  std::map<std::uint64_t, mapping> by_end_;
  std::map<std::uint64_t, mapping> by_serial_;
  range_set covered_;
  std::map<CUmemGenericAllocationHandle, unsigned> multicast_handles_;  // with their reference counts
  std::uint64_t serials_ = 0;
};

}  // namespace medusa
