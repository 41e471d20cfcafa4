#include <algorithm>
#include <filesystem>

#include "cli/assembly.hpp"
#include "cli/compare.hpp"
#include "cli/environment.hpp"
#include "cli/inspect.hpp"
#include "cli/origin.hpp"
#include "cli/output.hpp"
#include "cli/proof.hpp"
#include "cli/supervisor.hpp"
#include "cli/unstaged.hpp"
#include "serialization/archive_folder.hpp"
#include "serialization/full_check.hpp"
#include "serialization/unstaged.hpp"
#include "support/settings.hpp"
#include "support/sorting.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

void check_integrity(const archive& opened) {
  std::uint64_t stages = 0;
  std::uint64_t graphs = 0;
  for (const rank_record& rank : opened.index().ranks) {
    stages += rank.stages.size();
    for (const stage_entry& stage : rank.stages) graphs += is_saved(stage) ? stage.graphs : 0;
  }
  opened.check_whole();
  progress clock;
  std::uint64_t done = 0;
  try {
    check_all_records(opened, opened.index(), [&] {
      ++done;
      if (clock.is_due()) log_line(fmt::format("decoded {} of {} stages and graphs", done, stages + graphs));
    });
    check_plan(opened);
    static_cast<void>(get_origin(opened));
  } catch (const damaged_archive& problem) {
    fail("{} is damaged: {}", opened.path(), problem.what());
  }
  const std::size_t ranks = opened.index().ranks.size();
  if (ranks == 0) return print_line(opened.path() + " is whole: it holds a start plan alone");
  print_line(fmt::format("{} is whole: {}, {}", opened.path(),
                         unstaged::is_in(opened.index())
                             ? processes_text(ranks) + " with no Medusa calls"
                             : count_text(ranks, "rank") + ", " + count_text(stages, "stage"),
                         count_text(graphs, "graph")));
}

// Returns the archive that a start like the live one would choose.
const archive& archive_for(const index_record& live, const std::vector<listed_archive>& all,
                           const std::string& given) {
  if (!is_folder(given)) return *all.front().file;
  const archive* found = nullptr;
  for (const listed_archive& each : all) {
    if (each.index().machine != live.machine) continue;
    const bool holds_it = live.ranks.empty() ||
                          holds_rank(each.index(), live.ranks.front().rank, live.ranks.front().world_size);
    if (holds_it) return *each.file;
    if (found == nullptr) found = each.file.get();
  }
  if (found == nullptr) fail("{} has no archive for {}", given, machine_text(live.machine));
  return *found;
}

// A start from the archive would use its range, whatever the variables say.
void adopt_range(const archive& only) {
  set_variable(settings::range_base, std::to_string(only.index().addresses.address));
  set_variable(settings::range_size, std::to_string(only.index().addresses.size));
}

// The stages that a capture's comparison has made to run, and the images that it found to differ between
// starts, are recorded in the same way again.
void add_to_plan(evidence_plan& plan, const archive& only) {
  for (const rank_record& rank : only.index().ranks) {
    for (std::uint32_t number = 0; number < rank.stages.size(); ++number) {
      if (rank.stages[number].would_differ)
        plan.objections.push_back({number, rank.stages[number].always_runs});
    }
    std::vector<module_record> modules = modules_left_to_program(only, rank.stages);
    if (std::ranges::any_of(modules, is_known_by_names))
      plan.ranks.push_back({.rank = rank.rank, .earlier_modules = std::move(modules)});
  }
}

void report(const archive& archived, const comparison& totals) {
  if (totals.unclear_nodes != 0) {
    log_line(fmt::format(
        "note: bytes that are not pointers differ inside the struct arguments of {}, the first of "
        "kernel {}. Padding does that, and so would a changed number in a struct.",
        count_text(totals.unclear_nodes, "node"), in_quotes(totals.first_unclear_kernel)));
  }
  if (!totals.changed_values.empty()) {
    log_line(fmt::format("warning: the command now puts other bytes for {}, the first being {}",
                         count_text(totals.changed_values.size(), "value"),
                         in_quotes(totals.changed_values.front())));
  }
  print_line(fmt::format("{} matches the command: {}, {}", archived.path(),
                         count_text(totals.graphs, "graph"), count_text(totals.nodes, "node")));
}

// `record_again` returns the path of another fresh recording.
comparison compare_without_padding(const archive& archived, const archive& live,
                                   const std::function<std::string()>& record_again) {
  progress clock;
  padding_map padding;
  const auto compare = [&](const archive& other) {
    const auto after_graph = [&](const comparison& so_far) {
      if (clock.is_due()) log_line("compared " + count_text(so_far.graphs, "graph"));
      stop_if_asked();
    };
    return compare_archives(other, live, after_graph, &padding);
  };
  try {
    return compare(archived);
  } catch (const difference&) {
    if (!padding.met_a_difference) throw;
  }
  log_line("recording again, to see whether a parameter that differs is a number or holds padding");
  padding.is_learning = true;
  try {
    static_cast<void>(compare(archive(record_again())));
  } catch (const difference&) {  // NOLINT(bugprone-empty-catch): what was learned up to there still holds
  }
  padding.is_learning = false;
  return compare(archived);
}

// Returns the best capture for each kind of machine and number of ranks, in the order that a start tries.
std::vector<listed_archive> likeliest_archives(const std::vector<std::string>& paths, const options& chosen) {
  std::vector<listed_archive> all = list_archives(paths, [](const std::string&, const error&) { throw; });
  sort_by_likeness(all, request_for(chosen.command));
  sort_by_key(all, [](const listed_archive& one) { return one.ranks_lacking != 0; });
  std::vector<listed_archive> best;
  for (listed_archive& one : all) {
    const auto outdoes_it = [&](const listed_archive& kept) {
      return kept.ranks_lacking == 0 && serve_the_same_job(kept.index(), one.index()) &&
             !are_parts_of_one_capture(kept.index(), one.index());
    };
    if (std::ranges::none_of(best, outdoes_it)) best.push_back(std::move(one));
  }
  return best;
}

void compare_with_command(const std::vector<listed_archive>& all, const options& chosen,
                          const std::string& folder) {
  if (std::ranges::all_of(all, [](const listed_archive& each) { return each.index().ranks.empty(); }))
    fail("{} holds no stage and no graph to compare with the command's", chosen.archive);
  const bool is_one_capture = all.size() == 1 || std::ranges::all_of(all, [&](const listed_archive& each) {
                                return are_parts_of_one_capture(each.index(), all.front().index());
                              });
  if (is_one_capture) adopt_range(*all.front().file);
  starter command(chosen, folder);
  log_line(fmt::format("recording: the command {}, to compare them with the archive's",
                       unstaged::is_in(all.front().index()) ? "makes its graphs" : "runs its stages"));
  evidence_plan plan;
  for (const listed_archive& each : all) {
    if (is_one_capture) add_to_plan(plan, *each.file);
    plan.verified_archives.push_back({std::filesystem::absolute(each.file->path())});
  }
  const auto record = [&] {
    finished_start fresh = command.record(plan);
    const std::string path = fmt::format("{}/live-{}.medusa", folder, command.starts());
    assemble(fresh.processes.empty() ? number_processes(fresh.unstaged) : choose_ranks(fresh.processes),
             path);
    return path;
  };
  const archive live(record());
  const archive& archived = archive_for(live.index(), all, chosen.archive);
  try {
    report(archived, compare_without_padding(archived, live, record));
  } catch (const difference& found) {
    fail("{} does not match the command: {}", archived.path(), found.what());
  }
}

}  // namespace

int verify(const options& chosen) {
  const std::vector<std::string> paths = archives_at(chosen);
  int status = 0;
  for (const std::string& path : paths) {
    status |= reporting_errors([&] {
      check_integrity(archive(path));
      return 0;
    });
  }
  print_incomplete_captures(chosen.archive);
  if (status != 0 || chosen.command.empty()) return status;
  return supervise([&](const std::string& folder) {
    compare_with_command(likeliest_archives(paths, chosen), chosen, folder);
    return 0;
  });
}

}  // namespace medusa::cli
