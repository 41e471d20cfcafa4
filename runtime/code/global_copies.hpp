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
  // The addresses of one global in the fresh copy of the module, and in the program's own copy.
  struct copies {
    range fresh;
    range own;
  };

  void add(range fresh, range own);
  [[nodiscard]] std::vector<copies> all() const;

  // Returns the addresses of the global at `own` that a stage has to save. `fresh` is what the global holds
  // in the fresh copy, and `now` what it holds in the program's. If it is unchanged, nothing is saved.
  // Otherwise all of it is, so that no pointer is cut in two. The exception is a word that started as a
  // pointer to a function or to an unnamed constant: it is left out, unless it is now null or points at data.
  [[nodiscard]] std::vector<range> changes(range own, std::string fresh, const std::string& now,
                                           const std::function<bool(std::uint64_t)>& is_data) const;

 private:
  [[nodiscard]] std::optional<std::uint64_t> in_own_copy(std::uint64_t address) const;

  std::map<std::uint64_t, copies> by_fresh_address_;
  range_set own_;
};

}  // namespace medusa
