// Memory that the program has obtained and that the driver, not Medusa, has placed. It is tracked only in the
// starts of `medusa capture`. Safe on several threads.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "runtime/driver/driver.hpp"
#include "support/range_set.hpp"

namespace medusa {

enum class driver_memory_kind { device, pinned, pool, managed, registered, mapped, imported };

struct driver_allocation {
  range addresses;
  driver_memory_kind kind = driver_memory_kind::device;
  CUcontext context = nullptr;  // current when it was obtained; may be null
  std::uint32_t stage_id = 0;   // 0 outside stages, or else 1 + the number of the stage that obtained it
  bool is_nccls = false;        // NCCL obtained it for itself
  // The table fills these in. NCCL's allocations have slots of their own.
  std::uint32_t slot = 0;    // the lowest number that no live allocation of this kind, size and stage id had
  std::uint64_t serial = 0;  // differs for every allocation of the process
};

// "managed memory", "host memory that the program registered" and so on.
[[nodiscard]] const char* describe(driver_memory_kind kind);

class driver_memory_table {
 public:
  void add(driver_allocation obtained);
  // Does nothing if another allocation has taken its address meanwhile.
  void remove(const driver_allocation& returned);
  // Forgets the allocations of a context that has been destroyed. Pool memory and mappings outlive it.
  void forget_context(CUcontext context);

  // The allocation that holds this address, or ends at it.
  [[nodiscard]] std::optional<driver_allocation> find(std::uint64_t address) const;
  // The allocations that start within these addresses, and all allocations. Both are sorted by address.
  [[nodiscard]] std::vector<driver_allocation> starting_in(range addresses) const;
  [[nodiscard]] std::vector<driver_allocation> all() const { return starting_in({0, UINT64_MAX}); }

  // The addresses that the driver has given to graphs' allocation nodes. They are not listed as allocations,
  // because memory lies behind them only between the launches that allocate and free it.
  void add_graph_addresses(range addresses);
  [[nodiscard]] bool is_graph_address(std::uint64_t address) const;

 private:
  using group = std::tuple<driver_memory_kind, std::uint64_t, std::uint32_t, bool>;
  using entry = std::map<std::uint64_t, driver_allocation>::iterator;
  struct slot_set {
    std::set<std::uint32_t> vacant;
    std::uint32_t end = 0;
  };

  [[nodiscard]] static group group_of(const driver_allocation& one);
  entry erase(entry gone);

  mutable std::mutex mutex_;
  std::map<std::uint64_t, driver_allocation> live_;
  std::map<group, slot_set> slots_;
  range_set graph_addresses_;
  std::uint64_t serials_ = 0;
};

}  // namespace medusa
