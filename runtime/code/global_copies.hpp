// Compares a module's globals with those of a fresh copy of the module.
//
// A global may start as the address of another global or of a function. The driver places both anew in each
// copy, so such a word is compared by what it points at.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "support/range_set.hpp"

namespace medusa {

class global_copies {
 public:
  struct copies {
    range fresh;
    range own;
  };

  void add(range fresh, range own);
  [[nodiscard]] std::vector<copies> all() const;

  // Takes what the global at `own` holds in the fresh copy and now, and returns the addresses to save: none
  // if it is unchanged, and otherwise all of it, so that no pointer is cut in two. Only the words that have
  // pointed at a function, or at a constant with no name, are left out, unless they are now null or point at
  // data.
  [[nodiscard]] std::vector<range> changes(range own, std::string fresh, const std::string& now,
                                           const std::function<bool(std::uint64_t)>& is_data) const;

 private:
  [[nodiscard]] std::optional<std::uint64_t> in_own_copy(std::uint64_t address) const;

  std::map<std::uint64_t, copies> by_fresh_address_;
  range_set own_;
};

}  // namespace medusa
