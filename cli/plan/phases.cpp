#include "cli/plan/phases.hpp"

#include <algorithm>

#include "cli/output.hpp"
#include "restore/reporting/timeline.hpp"
#include "serialization/milestones.hpp"

namespace medusa::cli {
namespace {

constexpr const char* phase_of_stages = "the stages";
constexpr const char* phase_of_the_rest = "the rest, with capture's own work";
constexpr const char* phase_until_ready = "until ready";

std::uint64_t less(std::uint64_t whole, std::uint64_t part) { return whole - std::min(whole, part); }

// The phases that the normal start had, with this start's times.
std::vector<phase_record> divide(const start_times& start, const start_times& normal) {
  std::vector<phase_record> phases;
  std::uint64_t so_far = 0;
  const auto add = [&](const char* name, std::uint64_t end) {
    phases.push_back({name, less(end, so_far)});
    so_far = std::max(so_far, end);
  };
  if (normal.cuda_used) add(phase_before_cuda, start.cuda_used.value_or(0));
  if (normal.first_stage) {
    add(phase_before_stages, start.first_stage.value_or(0));
    std::uint64_t end = so_far;
    for (std::size_t i = 0; i < std::min(start.stages.size(), normal.stages.size()); ++i)
      end += start.stages[i].value_or(0);
    add(phase_of_stages, end);
  }
  add(normal.first_stage ? phase_of_the_rest : phase_until_ready, start.ready);
  return phases;
}

}  // namespace

start_times measure_start(const std::string& folder, std::uint64_t began, std::uint64_t ready,
                          const stories& processes) {
  start_times times{.ready = less(ready, began)};
  // Ranks wait for each other, so the start follows the process that reached its first stage last.
  const std::vector<milestone_passed> passed = read_milestones(folder);
  std::int32_t slowest = 0;
  for (const milestone_passed& each : passed) {
    if (each.which != milestone::first_stage || each.time > ready) continue;
    times.first_stage = less(each.time, began);
    slowest = each.process;
  }
  const auto cuda = std::ranges::find_if(passed, [&](const milestone_passed& each) {
    return each.which == milestone::cuda_used && each.time <= ready &&
           (slowest == 0 || each.process == slowest);
  });
  if (cuda != passed.end()) times.cuda_used = less(cuda->time, began);

  for (const process_story& story : processes) {
    times.stages.resize(std::max({times.stages.size(), story.stages.size(), story.checked.size()}));
    const auto add = [&](std::size_t stage, std::uint64_t time) {
      times.stages[stage] = std::max(times.stages[stage].value_or(0), time);
    };
    for (std::size_t i = 0; i < story.stages.size(); ++i) add(i, story.stages[i].microseconds);
    for (std::size_t i = 0; i < story.checked.size(); ++i) {
      if (story.checked[i].outcome == "restored") add(i, story.checked[i].microseconds);
    }
  }
  return times;
}

std::vector<phase_record> phases_of(const start_times& normal, const start_times& warm,
                                    const start_times* restored) {
  std::vector<phase_record> phases = divide(normal, normal);
  if (restored == nullptr) return phases;
  start_times whole = *restored;
  for (std::size_t i = 0; i < std::min(whole.stages.size(), warm.stages.size()); ++i) {
    if (!whole.stages[i]) whole.stages[i] = warm.stages[i];
  }
  const std::vector<phase_record> others = divide(whole, normal);
  for (std::size_t i = 0; i < phases.size(); ++i) phases[i].restored = others[i].normal;
  return phases;
}

std::vector<std::string> phase_lines(const std::vector<phase_record>& phases, const machine_record& machine) {
  const bool was_restored =
      std::ranges::any_of(phases, [](const phase_record& each) { return each.restored != 0; });
  const auto row = [&](const std::string& name, const std::string& normal, const std::string& left,
                       const std::string& saved) {
    return fmt::format("{:<36}{:>12}", name, normal) +
           (was_restored ? fmt::format("{:>10}{:>10}", left, saved) : "");
  };
  std::vector<std::string> lines{row(is_emulated(machine) ? "the whole start (emulated)" : "the whole start",
                                     "first start", "restored", "saved")};
  for (const phase_record& each : phases) {
    const bool has_saving = each.normal > each.restored && each.name != phase_of_the_rest;
    lines.push_back(row("  " + each.name, time_text(each.normal), time_text(each.restored),
                        has_saving ? time_text(each.normal - each.restored) : "-"));
  }
  if (was_restored)
    lines.emplace_back(
        "  each is one run, and the first may also have waited for files that the other found cached");
  return lines;
}

void add_normal_start_to_timeline(const std::vector<phase_record>& phases) {
  std::uint64_t began = timeline_beginning();
  for (const phase_record& each : phases) {
    // A start outside a capture has less to do in that phase, so its time is no baseline.
    if (each.name == phase_of_the_rest) break;
    add_timeline_phase(timeline_row::normal_start, each.name + ", at capture", began, began + each.normal);
    began += each.normal;
  }
}

}  // namespace medusa::cli
