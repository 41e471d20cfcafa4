#include "runtime/memory/driver_memory.hpp"

namespace medusa {

const char* describe(driver_memory_kind kind) {
  switch (kind) {
    case driver_memory_kind::device: return "device memory that the driver placed";
    case driver_memory_kind::pinned: return "pinned host memory that the driver placed";
    case driver_memory_kind::pool: return "device memory that the driver placed in a memory pool";
    case driver_memory_kind::managed: return "managed memory";
    case driver_memory_kind::registered: return "host memory that the program registered";
    case driver_memory_kind::mapped: return "memory that is mapped at an address of the driver's choice";
    case driver_memory_kind::imported: return "imported memory that the driver placed";
  }
  return "memory that the driver placed";
}

driver_memory_table::group driver_memory_table::group_of(const driver_allocation& one) {
  return {one.kind, one.addresses.size, one.stage_id, one.is_nccls};
}

driver_memory_table::entry driver_memory_table::erase(entry gone) {
  const auto slots = slots_.find(group_of(gone->second));
  slots->second.vacant.insert(gone->second.slot);
  if (slots->second.vacant.size() == slots->second.end) slots_.erase(slots);
  return live_.erase(gone);
}

void driver_memory_table::add(driver_allocation obtained) {
  const range addresses = obtained.addresses;
  if (addresses.size == 0) return;
  const std::lock_guard lock(mutex_);
  // Whatever is still listed at these addresses has been freed, by a call that is yet to report it.
  auto next = live_.lower_bound(addresses.address);
  if (next != live_.begin() && std::prev(next)->second.addresses.holds(addresses.address)) --next;
  while (next != live_.end() && next->first < addresses.end()) next = erase(next);

  slot_set& slots = slots_[group_of(obtained)];
  obtained.slot = slots.vacant.empty() ? slots.end++ : slots.vacant.extract(slots.vacant.begin()).value();
  obtained.serial = ++serials_;
  live_.emplace_hint(next, addresses.address, obtained);
}

void driver_memory_table::remove(const driver_allocation& returned) {
  const std::lock_guard lock(mutex_);
  const auto found = live_.find(returned.addresses.address);
  if (found != live_.end() && found->second.serial == returned.serial) erase(found);
}

void driver_memory_table::forget_context(CUcontext context) {
  const std::lock_guard lock(mutex_);
  for (auto next = live_.begin(); next != live_.end();) {
    driver_allocation& one = next->second;
    const bool outlives = one.kind == driver_memory_kind::pool || one.kind == driver_memory_kind::mapped;
    if (one.context == context && !outlives) {
      next = erase(next);
      continue;
    }
    if (one.context == context) one.context = nullptr;
    ++next;
  }
}

std::optional<driver_allocation> driver_memory_table::find(std::uint64_t address) const {
  const std::lock_guard lock(mutex_);
  const auto next = live_.upper_bound(address);
  if (next == live_.begin() || address > std::prev(next)->second.addresses.end()) return std::nullopt;
  return std::prev(next)->second;
}

std::vector<driver_allocation> driver_memory_table::starting_in(range addresses) const {
  const std::lock_guard lock(mutex_);
  std::vector<driver_allocation> found;
  for (auto next = live_.lower_bound(addresses.address); next != live_.end() && addresses.holds(next->first);
       ++next) {
    found.push_back(next->second);
  }
  return found;
}

void driver_memory_table::add_graph_addresses(range addresses) {
  const std::lock_guard lock(mutex_);
  graph_addresses_.add(addresses);
}

bool driver_memory_table::is_graph_address(std::uint64_t address) const {
  const std::lock_guard lock(mutex_);
  return graph_addresses_.run_at(address).size != 0;
}

}  // namespace medusa
