// Maps ranges of bytes to the addresses that they were copied from. The targets in the map never overlap.
#pragma once

#include "support/range_set.hpp"

namespace medusa {

struct logged_copy {
  range from;
  std::uint64_t to = 0;

  [[nodiscard]] range target() const { return {to, from.size}; }
};

class copy_map {
 public:
  // The copy replaces whatever the map held for its target.
  void add(const logged_copy& copy);
  void erase(range targets);

  // Returns the parts of the copies whose targets lie in `window`, in the order of their targets.
  [[nodiscard]] std::vector<logged_copy> into(range window) const;
  [[nodiscard]] std::vector<logged_copy> all() const { return into({0, UINT64_MAX}); }

 private:
  std::map<std::uint64_t, logged_copy> by_end_;
};

}  // namespace medusa
