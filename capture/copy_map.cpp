#include "capture/copy_map.hpp"

#include <algorithm>

namespace medusa {
namespace {

// The part of a copy that goes to the addresses from `start` to `end`.
logged_copy part_of(const logged_copy& copy, std::uint64_t start, std::uint64_t end) {
  return {{copy.from.address + (start - copy.to), end - start}, start};
}

}  // namespace

void copy_map::add(const logged_copy& copy) {
  erase(copy.target());
  by_end_[copy.target().end()] = copy;
}

void copy_map::erase(range targets) {
  for (auto next = by_end_.upper_bound(targets.address);
       next != by_end_.end() && next->second.to < targets.end();
       next = by_end_.upper_bound(targets.address)) {
    const auto [end, copy] = *next;
    by_end_.erase(next);
    if (copy.to < targets.address) by_end_[targets.address] = part_of(copy, copy.to, targets.address);
    if (end > targets.end()) by_end_[end] = part_of(copy, targets.end(), end);
  }
}

std::vector<logged_copy> copy_map::into(range window) const {
  std::vector<logged_copy> parts;
  for (auto next = by_end_.upper_bound(window.address);
       next != by_end_.end() && next->second.to < window.end(); ++next) {
    const auto& [end, copy] = *next;
    parts.push_back(part_of(copy, std::max(copy.to, window.address), std::min(end, window.end())));
  }
  return parts;
}

}  // namespace medusa
