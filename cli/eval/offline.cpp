// The subcommands of `medusa eval` that start no engine: the simulations, `fit` and `report`.
#include <fmt/core.h>

#include <algorithm>

#include "cli/eval/commands.hpp"
#include "cli/output.hpp"
#include "evaluation/input/readers.hpp"
#include "evaluation/modes.hpp"
#include "evaluation/report/report.hpp"
#include "evaluation/simulation/simulator.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

using namespace eval;

results simulate_all(const eval_options& chosen, const std::vector<trace>& loads) {
  const std::vector<std::string>& asked = chosen.engine.modes;
  const bool is_plain = chosen.policy == policy() && !chosen.with_process_start;
  results found;
  progress shown;
  for (const std::string& name : given_or(chosen.profiles, shipped_profiles())) {
    const profile times = load_profile(name);
    const bool has_any = std::ranges::any_of(all_modes, [&](auto mode) { return times.lacks(mode).empty(); });
    for (const trace& load : loads) {
      for (const std::string_view mode : all_modes) {
        if (!asked.empty() && std::ranges::count(asked, mode) == 0) continue;
        if (asked.empty() && has_any && !times.lacks(mode).empty()) {
          found.merge(
              {.notes = {fmt::format("{}: not run, since {} lacks {}", mode, name, times.lacks(mode))}});
          continue;
        }
        if (shown.is_due()) log_line("simulating " + series_name(times.model, mode, load.rate));
        ttft_series& series = found.series.emplace_back(series_of(
            simulate(times, mode, load, chosen.policy, chosen.with_process_start), times, mode, load));
        if (is_plain) continue;
        series.origin +=
            fmt::format("; {}, {} in flight, polls every {:g} s{}", count_text(chosen.policy.slots, "slot"),
                        chosen.policy.in_flight_limit, chosen.policy.poll_seconds,
                        chosen.with_process_start ? ", with process start" : "");
      }
    }
  }
  return found;
}

}  // namespace

int simulate_figures(const eval_options& chosen) {
  std::vector<trace> loads;
  for (const double rate : {1, 2, 5, 6, 7, 8, 9, 10}) {
    loads.push_back(generate_trace({.rate = rate, .seconds = rate == 1 ? 120.0 : 60.0, .seed = chosen.seed}));
  }
  results found = simulate_all(chosen, loads);
  found.notes.emplace_back(
      "The trace is generated, so the errors against the paper include the luck of its arrivals.");
  const results beside = published_beside(found);
  print_series(chosen, found, beside);
  save_report(found, {.series = beside.series, .rows = published_results().rows}, folder_of(chosen));
  return 0;
}

int simulate_given(const eval_options& chosen) {
  const results found = simulate_all(chosen, loads_of(chosen, {2, 10}));
  results beside;
  if (!chosen.files.empty()) {
    beside = read_results(chosen.files);
  } else if (chosen.policy == policy() && !chosen.with_process_start) {
    beside = published_beside(found);
  }
  if (chosen.json && found.series.size() == 1) {
    print(series_json(found.series.front()) + '\n');
  } else {
    print_series(chosen, found, beside);
  }
  if (!chosen.folder.empty()) save_report(found, beside, chosen.folder);
  return 0;
}

int fit(const eval_options& chosen) {
  profile times = load_profile(chosen.profiles.front());
  const trace load = loads_of(chosen, {}).front();
  times.prefill = fit_prefill(times, load, chosen.policy, read_results(chosen.files).series);
  times.origin += "; prefill fitted on " + load.source;
  print(profile_json(times));
  return 0;
}

int report(const eval_options& chosen) {
  results found = read_results(chosen.files);
  const results beside = published_beside(found);
  print_series(chosen, found, beside);
  for (const sheet* kind : all_sheets()) {
    if (chosen.json || !found.rows.contains(kind)) continue;
    print_line(fmt::format("{}: {}", kind->title, count_text(found.rows.at(kind).size(), "row")));
  }
  if (!chosen.json || !chosen.folder.empty()) save_report(found, beside, folder_of(chosen));
  return 0;
}

}  // namespace medusa::cli
