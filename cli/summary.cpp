#include "cli/summary.hpp"

#include <algorithm>

#include "cli/output.hpp"
#include "cli/stage_groups.hpp"
#include "serialization/evidence_text.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

// A stage on all of this host's ranks. They work side by side, so a time is that of the slowest.
struct stage_summary {
  std::string name;
  std::string always_runs;
  std::uint64_t graphs = 0;
  std::uint64_t nodes = 0;
  std::uint64_t running = 0;  // microseconds
  std::uint64_t restoring = 0;
  bool is_usable = true;  // it could be saved, even if it has to run
  bool only_carries_caches = false;
};

void add_rank(std::vector<stage_summary>& stages, const process_story& rank) {
  for (std::uint32_t i = 0; i < rank.stages.size(); ++i) {
    const stage_entry& entry = rank.stages[i];
    stage_summary& stage = i < stages.size() ? stages[i] : stages.emplace_back(stage_summary{entry.name});
    stage.graphs += entry.graphs;
    stage.nodes += entry.nodes;
    stage.running = std::max(stage.running, entry.microseconds);
    stage.is_usable &= is_saved(entry) || entry.would_differ;
    stage.only_carries_caches = rank.only_carries_caches(i);
    if (is_saved(entry) || !stage.always_runs.empty()) continue;
    stage.always_runs = (rank.began->world_size > 1 ? fmt::format("on rank {}, ", rank.began->rank) : "") +
                        why_it_always_runs(entry);
  }
}

void add_results(std::vector<stage_summary>& stages, const std::vector<const stage_checked*>& results) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i] == nullptr) continue;
    stages[i].restoring = std::max(stages[i].restoring, results[i]->microseconds);
    if (results[i]->outcome == "restored" || !stages[i].always_runs.empty()) continue;
    stages[i].always_runs =
        results[i]->message.empty() ? "it always runs on another rank" : results[i]->message;
    stages[i].is_usable = false;
  }
}

std::vector<stage_summary> summarise(const recording& normal, const checked_start* checked) {
  std::vector<stage_summary> stages;
  for (const process_story* rank : normal.ranks) add_rank(stages, *rank);
  for (std::size_t i = 0; checked != nullptr && i < checked->ranks.size(); ++i)
    add_results(stages, checked->ranks[i].results);
  return stages;
}

bool restores(const stage_summary& stage) { return stage.always_runs.empty(); }

void log_stages(const std::vector<stage_summary>& stages, bool restoring) {
  const std::size_t most_lines = restoring ? 8 : 20;
  std::vector<stage_brief> briefs;
  for (const stage_summary& stage : stages) {
    if (restores(stage) == restoring)
      briefs.push_back({stage.name, stage.always_runs, stage.graphs, stage.nodes});
  }
  std::vector<stage_group> groups = group_stages(briefs);
  if (restoring) gather_stages_without_graphs(groups);
  std::size_t unlisted = 0;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    if (i < most_lines) log_line(group_text(groups[i]));
    unlisted += i < most_lines ? 0 : groups[i].members.size();
  }
  if (unlisted != 0)
    log_line(fmt::format("... and {} more like these, which `medusa inspect` lists", unlisted));
}

// Names what has been repaired, since marking that memory as scratch may spare each start the check of its
// inputs.
void log_repairs(const process_story& rank) {
  constexpr std::size_t most_listed = 5;
  std::size_t count = 0;
  for (const stage_changes& changes : rank.changes) {
    if (changes.repaired.empty() || !is_saved(rank.stages.at(changes.stage)) || ++count > most_listed)
      continue;
    const std::vector<input_seen>& inputs = rank.inputs[changes.stage];
    const auto first = std::ranges::find_if(
        inputs, [&](const input_seen& one) { return one.span.overlaps(changes.repaired.front()); });
    log_line(
        fmt::format("stage {}{} also saves what its kernels leave in {}, and so restores only while the "
                    "memory that it may have read is unchanged",
                    in_quotes(rank.stages[changes.stage].name), on_rank(rank),
                    first != inputs.end() ? first->description : "earlier memory"));
  }
  if (count > most_listed) log_line(fmt::format("... and {} more like these", count - most_listed));
}

void log_time_saved(const std::vector<stage_summary>& stages, const machine_record& machine, bool checked) {
  std::uint64_t running = 0;
  std::uint64_t restoring = 0;
  for (const stage_summary& stage : stages) {
    running += restores(stage) ? stage.running : 0;
    restoring += restores(stage) ? stage.restoring : 0;
  }
  if (!checked) {
    return log_line(
        fmt::format("time saved: up to {}; restoring was not tried", time_text(running, machine)));
  }
  log_line(fmt::format("time saved: {}: these stages took {} to run and {} to restore",
                       time_text(running - std::min(running, restoring), machine), time_text(running),
                       time_text(restoring)));
}

}  // namespace

void require_a_usable_stage(const recording& normal, const checked_start* checked) {
  const std::vector<stage_summary> stages = summarise(normal, checked);
  if (std::ranges::any_of(stages, &stage_summary::is_usable)) return;
  log_stages(stages, false);
  fail("nothing usable was recorded: every stage always runs");
}

void log_summary(const index_record& index, const recording& normal, const checked_start* checked) {
  const std::vector<stage_summary> stages = summarise(normal, checked);
  log_stages(stages, true);
  for (const process_story* rank : normal.ranks) log_repairs(*rank);
  log_stages(stages, false);
  const auto saves_work = [](const stage_summary& one) { return restores(one) && !one.only_carries_caches; };
  if (std::ranges::none_of(stages, saves_work)) {
    return log_line(std::ranges::any_of(stages, restores)
                        ? "every other stage must run, so the archive holds the caches alone"
                        : "every stage must run, so the archive restores nothing");
  }
  for (const std::string& line : evidence_lines(index)) log_line(line);
  if (checked != nullptr && index.evidence.answers + index.evidence.probe_bytes == 0)
    log_line("to compare what the program computes too, give --probe a command that prints an answer");
  log_time_saved(stages, index.machine, checked != nullptr);
}

void log_caches(const recording& normal, std::optional<double> seconds) {
  const process_story& first = *normal.ranks.front();
  if (first.caches.empty()) return;
  if (!seconds)
    return log_line("the caches were warm already, so the compiling that they save was not measured");
  log_line(
      fmt::format("on a machine without caches, the archive's also save the {} that filling them took here",
                  time_text(static_cast<std::uint64_t>(*seconds * 1e6), first.began->machine)));
}

}  // namespace medusa::cli
