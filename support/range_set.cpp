#include "support/range_set.hpp"

#include <algorithm>

namespace medusa {
namespace {

// Like upper_bound. The rows of a 2D copy come in rising or falling order, so both ends are tried first.
template <typename Map>
auto first_above(Map& ends, std::uint64_t address) {
  if (ends.empty() || ends.rbegin()->first <= address) return ends.end();
  return address < ends.begin()->first ? ends.begin() : ends.upper_bound(address);
}

}  // namespace

void range_set::add(range added) {
  if (added.size == 0) return;
  std::uint64_t start = added.address;
  std::uint64_t end = added.end();
  auto next = first_above(ends_, start);
  if (next != ends_.begin() && std::prev(next)->second >= start) --next;
  while (next != ends_.end() && next->first <= end) {
    start = std::min(start, next->first);
    end = std::max(end, next->second);
    next = ends_.erase(next);
  }
  ends_.emplace_hint(next, start, end);
}

void range_set::remove(range removed) {
  for (const range& part : inside(removed)) {
    const auto holder = std::prev(first_above(ends_, part.address));
    if (holder->second > part.end()) ends_.emplace(part.end(), holder->second);
    if (holder->first < part.address) {
      holder->second = part.address;
    } else {
      ends_.erase(holder);
    }
  }
}

std::vector<range> range_set::inside(range window) const {
  std::vector<range> parts;
  auto next = first_above(ends_, window.address);
  if (next != ends_.begin()) --next;
  for (; next != ends_.end() && next->first < window.end(); ++next) {
    const std::uint64_t start = std::max(next->first, window.address);
    const std::uint64_t end = std::min(next->second, window.end());
    if (start < end) parts.push_back({start, end - start});
  }
  return parts;
}

std::vector<range> range_set::outside(range window) const {
  std::vector<range> gaps;
  std::uint64_t start = window.address;
  for (const range& part : inside(window)) {
    if (part.address > start) gaps.push_back({start, part.address - start});
    start = part.end();
  }
  if (start < window.end()) gaps.push_back({start, window.end() - start});
  return gaps;
}

std::vector<range> range_set::all() const { return inside({0, UINT64_MAX}); }

range range_set::run_at(std::uint64_t address) const {
  const auto next = ends_.upper_bound(address);
  if (next == ends_.begin()) return {};
  const auto [start, end] = *std::prev(next);
  return address < end ? range{start, end - start} : range{};
}

std::uint64_t range_set::first_fit(std::uint64_t size, std::uint64_t alignment, std::uint64_t boundary,
                                   std::uint64_t from) const {
  auto next = ends_.upper_bound(from);
  if (next != ends_.begin()) --next;
  for (; next != ends_.end(); ++next) {
    const auto [start, end] = *next;
    std::uint64_t aligned = round_up(start, alignment);
    if (boundary != 0 && aligned % boundary + size > boundary) aligned = round_up(aligned, boundary);
    if (aligned < end && end - aligned >= size) return aligned;
  }
  return 0;
}

}  // namespace medusa
