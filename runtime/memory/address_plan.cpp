#include "runtime/memory/address_plan.hpp"

#include "serialization/chunks.hpp"

namespace medusa {
namespace {

constexpr std::uint64_t small_alignment = 512;  // what cuMemAlloc gives
constexpr std::uint64_t page = 4096;

}  // namespace

address_plan::address_plan(range addresses, std::uint64_t granule)
    : addresses_(addresses), granule_(granule) {
  free_granules_.add(device_part(addresses));
  free_pages_.add(host_part(addresses));
}

range address_plan::device_part(range addresses) { return {addresses.address, addresses.size / 8 * 7}; }

range address_plan::host_part(range addresses) { return {device_part(addresses).end(), addresses.size / 8}; }

bool address_plan::is_small(const size_class& group) const {
  return group.kind == memory_kind::device && group.size <= granule_ / 2;
}

std::uint64_t address_plan::least_alignment(const size_class& group) const {
  if (group.kind == memory_kind::pinned) return page;
  return is_small(group) ? small_alignment : granule_;
}

std::uint64_t address_plan::span(const size_class& group) const {
  return round_up(group.size, least_alignment(group));
}

free_space& address_plan::pool(const size_class& group) {
  if (group.kind == memory_kind::pinned) return free_pages_;
  return is_small(group) ? free_small_[group.device] : free_granules_;
}

void address_plan::follow(const std::vector<placement>& placements) {
  range_set placed;
  for (const auto& [key, address] : placements) {
    const bool on_host = key.group.kind == memory_kind::pinned;
    const range part = on_host ? host_part(addresses_) : device_part(addresses_);
    const range used{address, span(key.group)};
    if (used.size == 0 || !part.holds(used) || address % least_alignment(key.group) != 0 ||
        !placed.inside(used).empty()) {
      fail<damaged_archive>("it places {} bytes at {:#x}, where they cannot be", key.group.size, address);
    }
    placed.add(used);
    placements_[key] = address;
    (on_host ? free_pages_ : free_granules_)
        .remove({part.address, round_up(used.end(), granule_) - part.address});
  }
}

std::uint64_t address_plan::take(const allocation_key& key, std::uint64_t alignment) {
  if (key.group.size == 0 || key.group.size > addresses_.size || alignment > addresses_.size) return 0;
  alignment = std::max(alignment, least_alignment(key.group));
  const auto placed = placements_.find(key);
  if (placed != placements_.end() && placed->second % alignment == 0) return placed->second;

  const bool small = is_small(key.group);
  free_space& free = pool(key.group);
  std::uint64_t address = free.first_fit(span(key.group), alignment, small ? granule_ : 0);
  if (address == 0 && small) {
    address = free_granules_.first_fit(granule_, granule_);
    if (address == 0) return 0;
    free_granules_.remove({address, granule_});
    free.add({address, granule_});
  }
  if (address != 0) free.remove({address, span(key.group)});
  return address;
}

void address_plan::give_back(const placement& taken) {
  const auto placed = placements_.find(taken.key);
  if (placed != placements_.end() && placed->second == taken.address) return;
  pool(taken.key.group).add({taken.address, span(taken.key.group)});
}

bool address_plan::place(const placement& taken) {
  return placements_.emplace(taken.key, taken.address).second;
}

}  // namespace medusa
