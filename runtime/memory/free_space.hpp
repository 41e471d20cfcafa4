// The free addresses of one pool, from which an allocation takes the lowest that it fits in.
#pragma once

#include <map>

#include "support/range_set.hpp"

namespace medusa {

class free_space {
 public:
  void add(range freed);
  void remove(range used) { free_.remove(used); }
  // Like range_set::first_fit, but it does not search again through the gaps that were too small before.
  [[nodiscard]] std::uint64_t first_fit(std::uint64_t size, std::uint64_t alignment,
                                        std::uint64_t boundary = 0);

 private:
  // Maps a size to an address below which nothing of that size or larger fits. Addresses rise with sizes.
  using lower_bounds = std::map<std::uint64_t, std::uint64_t>;

  range_set free_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, lower_bounds> bounds_;  // by alignment and boundary
};

}  // namespace medusa
