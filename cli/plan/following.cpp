#include "cli/plan/following.hpp"

#include <algorithm>
#include <set>

#include "cli/environment.hpp"
#include "cli/plan/cache_placing.hpp"
#include "cli/plan/companion.hpp"
#include "cli/plan/conditions.hpp"
#include "cli/plan/memory_room.hpp"
#include "cli/plan/parts.hpp"
#include "cli/plan/phases.hpp"
#include "cli/plan/prefetch.hpp"
#include "restore/reporting/timeline.hpp"
#include "serialization/archive_folder.hpp"
#include "serialization/milestones.hpp"
#include "serialization/secrets.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

struct found_plan {
  std::unique_ptr<archive> source;
  plan_record plan;
};

void attempt(const char* otherwise, const std::function<void()>& part) {
  try {
    part();
  } catch (const std::exception& problem) {
    log_line(fmt::format("{}: {}", otherwise, problem.what()));
  }
}

// Of a folder's plans, one for this model comes first, then one for this machine, and then the likeliest.
// Each host of a capture has a plan of its own, and the very same command tells which is this host's.
std::optional<found_plan> choose_plan(std::vector<listed_archive> archives,
                                      const std::vector<unlikeness>& ranks, const digest& command) {
  const std::string gpus = archives.size() > 1 ? installed_gpus() : "";
  std::optional<found_plan> best;
  std::tuple<std::size_t, bool, unlikeness, bool, bool> least;
  for (std::size_t i = 0; i < archives.size() && (!best || ranks[i].operands == std::get<0>(least)); ++i) {
    attempt("the start plan is not followed", [&] {
      std::optional<plan_record> plan = get_plan(*archives[i].file);
      if (!plan) return;
      const std::tuple flaws(ranks[i].operands, plan->gpus != gpus, ranks[i], archives[i].ranks_lacking != 0,
                             plan->command != command);
      if (best && flaws >= least) return;
      best = {std::move(archives[i].file), std::move(*plan)};
      least = flaws;
    });
  }
  return best;
}

// A command that no longer names a file, such as the weights of another model, will not read it.
std::vector<read_file_record> files_to_read(const found_plan& found,
                                            const std::vector<std::string>& command) {
  std::set<digest> arguments{digest{}};
  for (const std::string& value : argument_values(command)) arguments.insert(digest_of(value));
  std::vector<read_file_record> reads;
  std::ranges::copy_if(found.plan.reads, std::back_inserter(reads),
                       [&](const read_file_record& read) { return arguments.contains(read.argument); });
  // The library reads all of the archive too.
  if (!found.source->index().ranks.empty())
    reads.insert(reads.begin(), read_file_record{found.source->path(), found.source->file_size()});
  return reads;
}

void read_ahead(const found_plan& found, const std::vector<std::string>& command) {
  start_companion("medusa-prefetch", [&] {
    const std::uint64_t began = boot_time();
    const std::uint64_t bytes =
        prefetch(files_to_read(found, command), prefetch_budget(memory_room(), found.plan.program_memory));
    if (const std::string path = settings::text(settings::timeline); !path.empty() && join_timeline(path))
      add_timeline_phase(timeline_row::reading_ahead, "read " + size_text(bytes) + " ahead", began,
                         boot_time());
  });
}

void place_files(const found_plan& found) {
  const std::uint64_t began = boot_time();
  if (is_part_on("caches")) place_caches(*found.source, found.plan.caches);
  if (!found.plan.start_cache.empty()) {
    attempt("the program starts without the start cache",
            [&] { give_start_cache(place_start_cache(*found.source, found.plan.start_cache)); });
  }
  add_timeline_phase(timeline_row::start_plan, "put the caches in place", began, boot_time());
}

}  // namespace

followed_plan follow_plan(const options& chosen, std::vector<listed_archive> archives,
                          const std::vector<unlikeness>& ranks) {
  unsetenv(start_cache_variable);
  const bool is_on = is_plan_on();
  const digest command = digest_of_command(chosen.command);
  const std::optional<found_plan> found = choose_plan(std::move(archives), ranks, command);
  if (!found) return {};
  if (is_part_on("read-ahead") && !found->plan.reads.empty())
    attempt("no file is read ahead", [&] { read_ahead(*found, chosen.command); });
  if (is_on) attempt("the caches are left for the program to fill", [&] { place_files(*found); });
  add_normal_start_to_timeline(found->plan.phases);
  return {found->source->index().ranks.empty() && found->plan.command == command};
}

}  // namespace medusa::cli
