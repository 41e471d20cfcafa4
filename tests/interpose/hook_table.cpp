#include "tests/interpose/hook_table.hpp"

namespace medusa::testing {

const std::vector<hook_row>& hook_rows() {
  static const std::vector<hook_row> rows = {
#define MEDUSA_HOOK(symbol, type, when, handler) {#symbol, #type, hooked::when},
#include "interpose/hooks.def"
#undef MEDUSA_HOOK
  };
  return rows;
}

std::set<std::string> substituted_symbols(preload_mode mode) {
  std::set<std::string> symbols;
  if (mode == preload_mode::idle || mode == preload_mode::disabled) return symbols;
  for (const hook_row& row : hook_rows()) {
    const bool is_active = row.when == hooked::always || mode == preload_mode::recording ||
                           (row.when == hooked::capturing && mode == preload_mode::checking);
    if (is_active) symbols.insert(row.symbol);
  }
  return symbols;
}

}  // namespace medusa::testing
