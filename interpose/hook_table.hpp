// Finds hooks by name and by the address of the real function.
#pragma once

#include "runtime/driver/entry_points.hpp"

namespace medusa {

enum class hooked { always, capturing, recording };

struct hook {
  lazy_symbol real;
  hooked when;
  void (*exported)();

  [[nodiscard]] bool is_active() const noexcept;
};

[[nodiscard]] hook* hook_named(const char* symbol) noexcept;

// What a lookup that found `function` should return. Names are no guide, since one name has several
// versions with different signatures.
[[nodiscard]] void* substitute(void* function) noexcept;

}  // namespace medusa
