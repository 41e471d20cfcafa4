#include "runtime/memory/mappings.hpp"

#include <algorithm>

namespace medusa {

const mapping* mapping_snapshot::at(std::uint64_t address) const {
  const auto found =
      std::ranges::upper_bound(all, address, {}, [](const mapping& one) { return one.addresses.end(); });
  return found != all.end() && found->addresses.holds(address) ? &*found : nullptr;
}

void mapping_table::add(range addresses, std::uint32_t stage_id) {
  const std::lock_guard lock(mutex_);
  by_end_[addresses.end()] = {addresses, stage_id, ++serials_};
  snapshot_.reset();
  memory_.count_mapped(static_cast<std::int64_t>(addresses.size));
}

std::vector<mapping> mapping_table::remove(range addresses) {
  std::vector<mapping> removed = inside(addresses);
  const std::lock_guard lock(mutex_);
  for (const mapping& one : removed) {
    if (by_end_.erase(one.addresses.end()) != 0)
      memory_.count_mapped(-static_cast<std::int64_t>(one.addresses.size));
  }
  snapshot_.reset();
  // This ends the memory's snapshot, and with it what stages have concluded from the mappings.
  memory_.unmark_scratch(addresses);
  return removed;
}

std::vector<mapping> mapping_table::inside(range addresses) const {
  const std::lock_guard lock(mutex_);
  std::vector<mapping> found;
  for (auto next = by_end_.upper_bound(addresses.address);
       next != by_end_.end() && next->second.addresses.address < addresses.end(); ++next) {
    found.push_back(next->second);
  }
  return found;
}

std::shared_ptr<const mapping_snapshot> mapping_table::snapshot() {
  const std::lock_guard lock(mutex_);
  if (snapshot_) return snapshot_;
  auto taken = std::make_shared<mapping_snapshot>();
  taken->all.reserve(by_end_.size());
  for (const auto& [end, one] : by_end_) {
    taken->all.push_back(one);
    taken->covered.add(one.addresses);
  }
  return snapshot_ = taken;
}

bool mapping_table::covers(range addresses) const {
  range_set mapped;
  for (const mapping& one : inside(addresses)) mapped.add(one.addresses);
  return mapped.covers(addresses);
}

}  // namespace medusa
