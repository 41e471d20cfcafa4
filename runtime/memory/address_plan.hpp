// Decides where in the fixed range each allocation goes. It makes no CUDA call.
//
// A key that has a placement always gets that address, and no other key ever does. Capture places the
// keys that are live at the edge of a stage; restore starts with all the placements of its capture.
// Other keys get what is free, which in a restore is what lies above the placements.
#pragma once

#include <map>

#include "runtime/memory/free_space.hpp"
#include "serialization/records.hpp"

namespace medusa {

class address_plan {
 public:
  address_plan(range addresses, std::uint64_t granule);

  // The last eighth of the range is for pinned host memory.
  [[nodiscard]] static range device_part(range addresses);
  [[nodiscard]] static range host_part(range addresses);

  // Call before anything is taken. Throws if the placements overlap or lie outside the range.
  void follow(const std::vector<placement>& placements);

  // 0 when the range is full. `alignment` may be 0.
  [[nodiscard]] std::uint64_t take(const allocation_key& key, std::uint64_t alignment);
  void give_back(const placement& taken);
  // Returns whether the key had no placement until now.
  bool place(const placement& taken);
  // From now on no key has one. Placed addresses that are not in use stay unused.
  void forget_placements() { placements_.clear(); }

  // Whether the allocation shares its granule with others.
  [[nodiscard]] bool is_small(const size_class& group) const;
  // The addresses that an allocation uses up.
  [[nodiscard]] std::uint64_t span(const size_class& group) const;

 private:
  [[nodiscard]] free_space& pool(const size_class& group);
  [[nodiscard]] std::uint64_t least_alignment(const size_class& group) const;

  range addresses_;
  std::uint64_t granule_;
  std::map<allocation_key, std::uint64_t> placements_;
  free_space free_granules_;
  free_space free_pages_;
  std::map<std::uint32_t, free_space> free_small_;  // by device, within the granules that it has taken
};

}  // namespace medusa
