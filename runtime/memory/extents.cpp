#include "runtime/memory/extents.hpp"

namespace medusa {
namespace {

const extent* holder_of(const std::map<std::uint64_t, extent>& by_address, std::uint64_t address) {
  const auto next = by_address.upper_bound(address);
  if (next == by_address.begin()) return nullptr;
  const extent& candidate = std::prev(next)->second;
  return candidate.addresses.holds(address) ? &candidate : nullptr;
}

bool is_reservation(const extent* one) { return one != nullptr && one->kind == memory_kind::reservation; }

}  // namespace

void extent_table::set_fixed_range(range addresses) {
  const std::lock_guard lock(mutex_);
  fixed_range_ = addresses;
}

range extent_table::fixed_range() const {
  const std::lock_guard lock(mutex_);
  return fixed_range_;
}

void extent_table::add(const extent& added) {
  const std::lock_guard lock(mutex_);
  by_address_[added.addresses.address] = added;
}

void extent_table::remove(std::uint64_t address) {
  const std::lock_guard lock(mutex_);
  by_address_.erase(address);
}

std::optional<extent> extent_table::find(std::uint64_t address) const {
  const std::lock_guard lock(mutex_);
  const extent* holder = holder_of(by_address_, address);
  return holder != nullptr ? std::optional(*holder) : std::nullopt;
}

bool extent_table::admits(range addresses) const {
  const std::lock_guard lock(mutex_);
  const extent* last = holder_of(by_address_, addresses.address);
  if (last == nullptr) return !fixed_range_.holds(addresses.address);
  while (addresses.size > last->addresses.end() - addresses.address) {
    if (!is_reservation(last)) return false;
    last = holder_of(by_address_, last->addresses.end());
    if (!is_reservation(last)) return false;
  }
  return true;
}

}  // namespace medusa
