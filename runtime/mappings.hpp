// What the program has mapped into its own address reservations with cuMemMap.
#pragma once

#include <map>
#include <mutex>

#include "runtime/memory.hpp"

namespace medusa {

struct mapping {
  range addresses;
  std::uint32_t scope = 0;
  std::uint64_t serial = 0;
};

// The mapping in `sorted` that holds this address, or null.
[[nodiscard]] const mapping* mapping_at(const std::vector<mapping>& sorted, std::uint64_t address);

class mapping_table {
 public:
  explicit mapping_table(memory_manager& memory) : memory_(memory) {}

  void add(range addresses, std::uint32_t scope);
  // Returns the mappings that were there.
  std::vector<mapping> remove(range addresses);
  [[nodiscard]] std::vector<mapping> inside(range addresses) const;
  [[nodiscard]] std::vector<mapping> all() const { return inside({0, UINT64_MAX}); }
  [[nodiscard]] bool covers(range addresses) const;

 private:
  memory_manager& memory_;
  mutable std::mutex mutex_;
  std::map<std::uint64_t, mapping> by_end_;
  std::uint64_t serials_ = 0;
};

}  // namespace medusa
