// Finds hooks by name and by the address of the real function.
#pragma once

#include "runtime/driver/entry_points.hpp"

namespace medusa {

// In which starts a hook is active. interpose/hooks.def explains the three.
enum class hooked { always, capturing, recording };

struct hook {
  lazy_symbol real;
  hooked when;
  void (*exported)();

  [[nodiscard]] bool is_active() const noexcept;
};

[[nodiscard]] hook* hook_named(const char* symbol) noexcept;

// Returns the hook for this function of the driver, or the function itself if it has no active hook. It goes
// by the address, because one name can stand for several versions with different signatures.
[[nodiscard]] void* substitute(void* function) noexcept;

}  // namespace medusa
