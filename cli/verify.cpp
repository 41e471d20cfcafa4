#include <algorithm>
#include <filesystem>
#include <list>

#include "cli/assembly.hpp"
#include "cli/compare.hpp"
#include "cli/environment.hpp"
#include "cli/inspect.hpp"
#include "cli/output.hpp"
#include "cli/proof.hpp"
#include "cli/supervisor.hpp"
#include "cli/unstaged.hpp"
#include "serialization/full_check.hpp"
#include "serialization/unstaged.hpp"
#include "support/settings.hpp"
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

const archive& archive_for(const machine_record& machine, const std::list<archive>& all,
                           const std::string& given) {
  if (!is_folder(given)) return all.front();
  const archive* found = nullptr;
  for (const archive& each : all) {
    const bool has_usual_name = each.path().ends_with('/' + archive_name_for(machine));
    if (each.index().machine == machine && (found == nullptr || has_usual_name)) found = &each;
  }
  if (found == nullptr) fail("{} has no archive for {}", given, machine_text(machine));
  return *found;
}

// A start from the archive would use its range, whatever the variables say.
void adopt_range(const archive& only) {
  set_variable(settings::range_base, std::to_string(only.index().addresses.address));
  set_variable(settings::range_size, std::to_string(only.index().addresses.size));
}

// The stages that a capture's comparison has made to run, and the images that it found to differ between
// starts, are recorded in the same way again.
evidence_plan plan_like(const archive& only) {
  evidence_plan plan;
  for (const rank_record& rank : only.index().ranks) {
    for (std::uint32_t number = 0; number < rank.stages.size(); ++number) {
      if (rank.stages[number].would_differ)
        plan.objections.push_back({number, rank.stages[number].always_runs});
    }
    std::vector<module_record> modules = modules_left_to_program(only, rank.stages);
    if (std::ranges::any_of(modules, is_known_by_names))
      plan.ranks.push_back({.rank = rank.rank, .earlier_modules = std::move(modules)});
  }
  return plan;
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

void compare_with_command(const std::list<archive>& all, const options& chosen, const std::string& folder) {
  if (std::ranges::all_of(all, [](const archive& each) { return each.index().ranks.empty(); }))
    fail("{} holds no stage and no graph to compare with the command's", chosen.archive);
  if (all.size() == 1) adopt_range(all.front());
  starter command(chosen, folder);
  log_line(fmt::format("recording: the command {}, to compare them with the archive's",
                       unstaged::is_in(all.front().index()) ? "makes its graphs" : "runs its stages"));
  evidence_plan plan = all.size() == 1 ? plan_like(all.front()) : evidence_plan();
  for (const archive& each : all) plan.verified_archives.push_back({std::filesystem::absolute(each.path())});
  const auto record = [&] {
    finished_start fresh = command.record(plan);
    const std::string path = fmt::format("{}/live-{}.medusa", folder, command.starts());
    assemble(fresh.processes.empty() ? number_processes(fresh.unstaged) : choose_ranks(fresh.processes),
             path);
    return path;
  };
  const archive live(record());
  const archive& archived = archive_for(live.index().machine, all, chosen.archive);
  try {
    report(archived, compare_without_padding(archived, live, record));
  } catch (const difference& found) {
    fail("{} does not match the command: {}", archived.path(), found.what());
  }
}

}  // namespace

int verify(const options& chosen) {
  std::list<archive> all;
  int status = 0;
  for (const std::string& path : archives_at(chosen.archive)) {
    status |= reporting_errors([&] {
      check_integrity(all.emplace_back(path));
      return 0;
    });
  }
  if (status != 0 || chosen.command.empty()) return status;
  return supervise([&](const std::string& folder) {
    compare_with_command(all, chosen, folder);
    return 0;
  });
}

}  // namespace medusa::cli
