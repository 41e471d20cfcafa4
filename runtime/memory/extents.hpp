// Where each of Medusa's allocations starts and ends. Safe on several threads.
//
// The driver refuses a copy or a fill that runs past the end of an allocation. It cannot do that for
// Medusa's, which it sees as adjacent mappings, so every copy and fill is checked here. Unlike the memory
// manager's list, this table keeps a buffer that was freed in stream order until its stream has reached the
// free.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "serialization/records.hpp"

namespace medusa {

struct extent {
  range addresses;
  memory_kind kind = memory_kind::device;
  std::uint32_t device = 0;
};

class extent_table {
 public:
  void set_fixed_range(range addresses);
  [[nodiscard]] range fixed_range() const;

  void add(const extent& added);
  void remove(std::uint64_t address);

  // The extent that holds this address.
  [[nodiscard]] std::optional<extent> find(std::uint64_t address) const;
  // Returns false if these addresses start in an allocation of Medusa's and leave it, or start in a part of
  // the fixed range that is not allocated. As in the driver, adjacent address reservations count as one.
  [[nodiscard]] bool admits(range addresses) const;

 private:
  mutable std::mutex mutex_;
  range fixed_range_;
  std::map<std::uint64_t, extent> by_address_;
};

}  // namespace medusa
