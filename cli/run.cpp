#include <cstdlib>

#include "cli/commands.hpp"
#include "cli/environment.hpp"
#include "cli/installation.hpp"
#include "cli/origin.hpp"
#include "cli/plan/following.hpp"
#include "restore/reporting/timeline.hpp"
#include "support/error.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

// If the right archive cannot be read, the start takes another archive, whose miss would hide the cause.
// If no archive can be read, the miss names the cause, so no warning is needed.
std::vector<listed_archive> archives_to_choose_from(const std::string& path) {
  word_list problems;
  std::vector<listed_archive> archives = readable_archives(
      path, [&](const std::string&, const error& problem) { problems.emplace_back(problem.what()); });
  if (archives.empty()) return archives;
  for (const std::string& problem : problems)
    log_line("warning: this start passes over a file that may be its archive: " + problem);
  return archives;
}

}  // namespace

// `medusa run` passes its flags to the library as variables, follows the start plan, and then becomes the
// program.
int run(const options& chosen) {
  if (chosen.emulate) put_emulator_on_library_path();
  if (settings::is_on(settings::disable)) return execute(chosen.command);

  unsetenv(settings::archive);
  unsetenv(archive_order_variable);
  unsetenv(settings::journal);
  unsetenv(settings::strict);
  unsetenv(settings::report);
  unsetenv(settings::timeline);
  // The paths are made absolute, since the program may change its working folder before they are used.
  if (!chosen.report.empty()) set_variable(settings::report, absolute_path(chosen.report));
  if (!chosen.timeline.empty() && begin_timeline(absolute_path(chosen.timeline)))
    set_variable(settings::timeline, absolute_path(chosen.timeline));
  if (chosen.strict) set_variable(settings::strict, "1");
  std::vector<listed_archive> archives = archives_to_choose_from(absolute_path(chosen.archive));
  const std::vector<unlikeness> ranks = sort_by_likeness(archives, request_for(chosen.command));
  if (archives.size() > 1) set_variable(archive_order_variable, order_text(archives));
  const followed_plan followed = follow_plan(chosen, std::move(archives), ranks);
  if (!followed.is_all_there_is || chosen.strict || !chosen.report.empty()) {
    preload_library();
    set_variable(settings::archive, absolute_path(chosen.archive));
  }
  return execute(chosen.command);
}

}  // namespace medusa::cli
