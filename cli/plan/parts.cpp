#include "cli/plan/parts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "cli/environment.hpp"
#include "cli/installation.hpp"
#include "support/error.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {

bool is_part_on(std::string_view part) {
  // The command carries out the first two, python/startup the next three, and vLLM's plugin two more.
  constexpr std::array parts{"caches", "read-ahead", "bytecode",  "imports",
                             "gc",     "compiled",   "profiling", "all"};
  std::string list = settings::text(plan_off_variable);
  std::ranges::replace(list, ',', ' ');
  std::istringstream names(list);
  bool is_on = true;
  for (std::string name; names >> name;) {
    if (std::ranges::count(parts, name) == 0)
      fail("{} lists {}, which is none of {}", plan_off_variable, in_quotes(name), fmt::join(parts, ", "));
    is_on &= name != part && name != "all";
  }
  return is_on;
}

void give_start_cache(const std::string& folder) {
  set_variable(start_cache_variable, folder);
  if (is_part_on("bytecode") || is_part_on("gc") || is_part_on("imports")) put_start_plan_on_python_path();
}

}  // namespace medusa::cli
