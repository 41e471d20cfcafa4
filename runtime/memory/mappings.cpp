#include "runtime/memory/mappings.hpp"

namespace medusa {

void mapping_table::note_multicast(CUmemGenericAllocationHandle handle) {
  const std::lock_guard lock(mutex_);
  multicast_handles_.try_emplace(handle, 1);
}

void mapping_table::note_retained(CUmemGenericAllocationHandle handle, std::uint64_t mapped_address) {
  const std::optional<mapping> mapped = find(mapped_address);
  const std::lock_guard lock(mutex_);
  if (multicast_handles_.contains(handle) || (mapped && mapped->is_multicast)) ++multicast_handles_[handle];
}

void mapping_table::note_released(CUmemGenericAllocationHandle handle) {
  const std::lock_guard lock(mutex_);
  const auto found = multicast_handles_.find(handle);
  if (found != multicast_handles_.end() && --found->second == 0) multicast_handles_.erase(found);
}

void mapping_table::add(range addresses, std::uint32_t stage_id, CUmemGenericAllocationHandle handle) {
  const std::lock_guard lock(mutex_);
  const mapping added{addresses, stage_id, ++serials_, multicast_handles_.contains(handle)};
  by_end_[addresses.end()] = by_serial_[added.serial] = added;
  covered_.add(addresses);
  if (!added.is_multicast) memory_.count_mapped(static_cast<std::int64_t>(addresses.size));
}

std::vector<mapping> mapping_table::remove(range addresses) {
  std::vector<mapping> removed = inside(addresses);
  const std::lock_guard lock(mutex_);
  for (const mapping& one : removed) {
    if (by_serial_.erase(one.serial) == 0) continue;
    by_end_.erase(one.addresses.end());
    covered_.remove(one.addresses);
    if (!one.is_multicast) memory_.count_mapped(-static_cast<std::int64_t>(one.addresses.size));
  }
  memory_.unmark_scratch(addresses);
  return removed;
}

std::optional<mapping> mapping_table::find(std::uint64_t address) const {
  const std::vector<mapping> found = inside({address, 1});
  return found.empty() ? std::nullopt : std::optional(found.front());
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

bool mapping_table::covers(range addresses) const {
  const std::lock_guard lock(mutex_);
  return covered_.covers(addresses);
}

range mapping_table::run_at(std::uint64_t address) const {
  const std::lock_guard lock(mutex_);
  return covered_.run_at(address);
}

std::uint64_t mapping_table::newest_serial() const {
  const std::lock_guard lock(mutex_);
  return serials_;
}

std::vector<mapping> mapping_table::newer_than(std::uint64_t serial) const {
  const std::lock_guard lock(mutex_);
  std::vector<mapping> found;
  for (auto next = by_serial_.upper_bound(serial); next != by_serial_.end(); ++next)
    found.push_back(next->second);
  return found;
}

}  // namespace medusa
