// A set of numbers that tells in logarithmic time how many of its members are less than a given one.
//
// The standard library has no such set. GCC's own tree for this has static members with destructors, which
// would give libmedusa.so a global constructor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace medusa {

class ranked_set {
 public:
  // The number must be greater than every number that was added before.
  void append(std::uint64_t number) {
    const std::size_t place = entries_.size();
    entries_.push_back({number, erased_before(place) - erased_before(place & (place + 1))});
  }

  // Does nothing unless the number is a member.
  void erase(std::uint64_t number) {
    const std::size_t place = place_of(number);
    if (place == entries_.size() || entries_[place].number != number || entries_[place].is_erased) return;
    entries_[place].is_erased = true;
    for (std::size_t i = place; i < entries_.size(); i |= i + 1) ++entries_[i].erased_in_span;
    if (erased_before(entries_.size()) <= entries_.size() / 2) return;
    std::erase_if(entries_, [](const entry& one) { return one.is_erased; });
    for (entry& one : entries_) one.erased_in_span = 0;
  }

  [[nodiscard]] std::size_t size() const { return entries_.size() - erased_before(entries_.size()); }

  [[nodiscard]] std::size_t count_below(std::uint64_t number) const {
    const std::size_t place = place_of(number);
    return place - erased_before(place);
  }

 private:
  // An erased entry stays until half of all are erased. The counts of those form a Fenwick tree: entry i
  // counts the erased ones from entry i & (i + 1) up to itself.
  struct entry {
    std::uint64_t number = 0;
    std::size_t erased_in_span = 0;
    bool is_erased = false;
  };

  [[nodiscard]] std::size_t place_of(std::uint64_t number) const {
    return std::ranges::lower_bound(entries_, number, {}, &entry::number) - entries_.begin();
  }

  [[nodiscard]] std::size_t erased_before(std::size_t place) const {
    std::size_t count = 0;
    for (; place != 0; place &= place - 1) count += entries_[place - 1].erased_in_span;
    return count;
  }

  std::vector<entry> entries_;  // sorted
};

}  // namespace medusa
