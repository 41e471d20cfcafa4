#include <cstdlib>

#include "cli/commands.hpp"
#include "cli/environment.hpp"
#include "cli/installation.hpp"
#include "support/settings.hpp"

namespace medusa::cli {

int run(const options& chosen) {
  if (chosen.emulate) put_emulator_on_library_path();
  if (settings::is_on(settings::disable)) return execute(chosen.command);

  preload_library();
  unsetenv(settings::journal);
  unsetenv(settings::strict);
  unsetenv(settings::report);
  unsetenv(settings::timeline);
  // The program may change its folder before the library reads these.
  set_variable(settings::archive, absolute_path(chosen.archive));
  if (!chosen.report.empty()) set_variable(settings::report, absolute_path(chosen.report));
  if (!chosen.timeline.empty()) set_variable(settings::timeline, absolute_path(chosen.timeline));
  if (chosen.strict) set_variable(settings::strict, "1");
  return execute(chosen.command);
}

}  // namespace medusa::cli
