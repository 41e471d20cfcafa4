// interpose/hooks.def as data.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "tests/interpose/preload.hpp"

namespace medusa::testing {

enum class hooked { always, capturing, recording };

struct hook_row {
  std::string symbol;  // "cuMemAlloc_v2"
  std::string type;    // "PFN_cuMemAlloc_v3020"
  hooked when = hooked::always;
};

[[nodiscard]] const std::vector<hook_row>& hook_rows();

// The symbols for which lookups give a hook.
[[nodiscard]] std::set<std::string> substituted_symbols(preload_mode mode);

}  // namespace medusa::testing
