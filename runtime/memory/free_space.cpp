#include "runtime/memory/free_space.hpp"

namespace medusa {

void free_space::add(range freed) {
  free_.add(freed);
  const range gap = free_.run_at(freed.address);
  for (auto& [rules, bounds] : bounds_) {
    // Sizes that are too large for the gap keep their bound. For all others the search begins at the gap.
    const auto too_large = bounds.upper_bound(gap.size);
    if (too_large == bounds.begin() || std::prev(too_large)->second <= gap.address) continue;
    auto first = bounds.emplace(gap.size + 1, std::prev(too_large)->second).first;
    const auto end = first;
    while (first != bounds.begin() && std::prev(first)->second > gap.address) --first;
    first->second = gap.address;
    bounds.erase(std::next(first), end);
  }
}

std::uint64_t free_space::first_fit(std::uint64_t size, std::uint64_t alignment, std::uint64_t boundary) {
  lower_bounds& bounds = bounds_[{alignment, boundary}];
  auto larger = bounds.upper_bound(size);
  const std::uint64_t from = larger == bounds.begin() ? 0 : std::prev(larger)->second;
  const std::uint64_t address = free_.first_fit(size, alignment, boundary, from);
  if (address == 0) return 0;
  bounds[size] = address;
  while (larger != bounds.end() && larger->second <= address) larger = bounds.erase(larger);
  return address;
}

}  // namespace medusa
