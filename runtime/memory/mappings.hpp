// What the program has mapped into its own address reservations with cuMemMap.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "runtime/memory/memory.hpp"

namespace medusa {

struct mapping {
  range addresses;
  std::uint32_t stage_id = 0;
  std::uint64_t serial = 0;
};

// The mappings at one moment. A caching allocator has thousands.
struct mapping_snapshot {
  std::vector<mapping> all;  // by address
  range_set covered;

  // The one that holds this address, or null.
  [[nodiscard]] const mapping* at(std::uint64_t address) const;
};

class mapping_table {
 public:
  explicit mapping_table(memory_manager& memory) : memory_(memory) {}

  void add(range addresses, std::uint32_t stage_id);
  // Returns the mappings that were there.
  std::vector<mapping> remove(range addresses);
  [[nodiscard]] std::vector<mapping> inside(range addresses) const;
  // It is the same one for as long as nothing is mapped or unmapped.
  [[nodiscard]] std::shared_ptr<const mapping_snapshot> snapshot();
  [[nodiscard]] bool covers(range addresses) const;

 private:
  memory_manager& memory_;
  mutable std::mutex mutex_;
  std::map<std::uint64_t, mapping> by_end_;
  std::shared_ptr<const mapping_snapshot> snapshot_;  // null once it is out of date
  std::uint64_t serials_ = 0;
};

}  // namespace medusa
