#include "tests/interpose/hook_table.hpp"

namespace medusa::testing {

const std::vector<hook_row>& hook_rows() {
  constexpr bool always = false;
  constexpr bool recording = true;
  static const std::vector<hook_row> rows = {
#define MEDUSA_HOOK(symbol, type, when, handler) {#symbol, #type, when},
#include "interpose/hooks.def"
#undef MEDUSA_HOOK
  };
  return rows;
}

std::set<std::string> substituted_symbols(preload_mode mode) {
  std::set<std::string> symbols;
  if (mode == preload_mode::idle || mode == preload_mode::disabled) return symbols;
  for (const hook_row& row : hook_rows()) {
    if (!row.capture_only || mode == preload_mode::recording) symbols.insert(row.symbol);
  }
  return symbols;
}

}  // namespace medusa::testing
