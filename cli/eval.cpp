#include "cli/eval.hpp"

#include <unistd.h>

#include <algorithm>
#include <exception>
#include <filesystem>

#include "cli/commands.hpp"
#include "cli/eval_options.hpp"
#include "cli/installation.hpp"
#include "cli/output.hpp"
#include "cli/supervisor.hpp"
#include "evaluation/input/readers.hpp"
#include "evaluation/live/experiments.hpp"
#include "evaluation/modes.hpp"
#include "evaluation/report/report.hpp"
#include "evaluation/simulation/simulator.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

using namespace eval;

template <typename Value>
Value given_or(const Value& given, const Value& otherwise) {
  return given == Value() ? otherwise : given;
}

std::string folder_of(const eval_options& chosen) {
  return given_or<std::string>(chosen.folder, "medusa-eval");
}

// `shortens` is for the emulator, which would take hours over ShareGPT's lengths.
std::vector<trace> loads_of(const eval_options& chosen, const std::vector<double>& default_rates,
                            bool shortens = false) {
  std::vector<trace> loads(chosen.traces.size());
  std::ranges::transform(chosen.traces, loads.begin(), read_trace);
  shortens &= loads.empty();
  for (const double rate : loads.empty() ? given_or(chosen.rates, default_rates) : std::vector<double>()) {
    loads.push_back(generate_trace({rate, given_or(chosen.seconds, shortens ? 5.0 : 60.0),
                                    static_cast<std::size_t>(chosen.requests), chosen.seed}));
  }
  const int prompt = given_or(chosen.longest_prompt, shortens ? 32 : most_tokens);
  const int output = given_or(chosen.longest_output, shortens ? 16 : most_tokens);
  for (trace& load : loads) {
    if (prompt != most_tokens) load.source += fmt::format(" (prompts cut to {})", prompt);
    if (output != most_tokens) load.source += fmt::format(" (outputs cut to {})", output);
    for (request& each : load.requests) {
      each.prompt_tokens = std::min(each.prompt_tokens, prompt);
      each.output_tokens = std::min(each.output_tokens, output);
    }
  }
  return loads;
}

void print_series(const eval_options& chosen, const results& found, const results& beside) {
  std::vector<ttft_series> references = beside.series;
  for (const ttft_series& each : found.series) {
    references.push_back({.name = each.name, .origin = each.origin, .p50 = each.p50, .p99 = each.p99});
  }
  if (chosen.json) {
    print(ttft_json(found.series, references) + '\n');
  } else if (!found.series.empty()) {
    print(ttft_text(found.series, references));
  }
  for (const std::string& note : found.notes) chosen.json ? log_line(note) : print_line(note);
}

void save_report(const results& found, const results& beside, const std::string& folder) {
  log_line("wrote " + write_report(found, beside, folder) + ", with CSV beside it");
}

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

allreduce_settings allreduce_defaults(const eval_options& chosen, const machine& host) {
  allreduce_settings settings{.ranks = {2},
                              .backends = given_or(chosen.backends, {"custom"}),
                              .repeats = given_or(chosen.repeats, host.emulated ? 3 : 20)};
  for (int ranks = 4; ranks <= std::min(host.gpus, 8); ranks *= 2) settings.ranks.push_back(ranks);
  for (int size = 128; size <= (host.emulated ? 1 << 13 : 1 << 23); size *= 4) settings.sizes.push_back(size);
  settings.ranks = given_or(chosen.ranks, settings.ranks);
  settings.sizes = given_or(chosen.sizes, settings.sizes);
  return settings;
}

// An engine fills its GPU's memory, so slots share one only if the user says so.
policy live_policy(const eval_options& chosen, const engine& kind, findings& into) {
  policy live = chosen.policy;
  const auto gpus = static_cast<int>(kind.settings.gpus.size());
  if (chosen.slots_given || kind.host.emulated || kind.host.gpus == 0 || gpus >= live.slots) return live;
  live.slots = gpus;
  into.found.notes.push_back(fmt::format("{}, one for each GPU; the paper has 4", count_text(gpus, "slot")));
  return live;
}

void run_experiment(const eval_options& chosen, engine& kind, findings& into) {
  using lengths = std::vector<int>;
  const bool emulated = kind.host.emulated;
  if (chosen.experiment == "ttft") {
    const std::vector<trace> loads = loads_of(chosen, {2}, emulated);
    for (const trace& load : loads) {
      std::string stem = fmt::format("trace-qps{:g}", load.rate);
      while (into.files.contains(stem + ".csv")) stem += '+';  // as for the series of two loads at one rate
      into.files[stem + ".csv"] = trace_csv(load);
    }
    run_ttft(kind,
             {loads, live_policy(chosen, kind, into), given_or(chosen.repeats, 1),
              chosen.prespawn ? chosen.spares : 0, chosen.seed},
             into);
  } else if (chosen.experiment == "startup") {
    run_startup(kind, {given_or(chosen.repeats, 3), chosen.prespawn}, into);
  } else if (chosen.experiment == "decode") {
    run_decode(kind,
               {given_or(chosen.batches, {1, 8, 16}),
                given_or(chosen.prompt_lengths, emulated ? lengths{8, 32} : lengths{20, 161, 1000}),
                given_or(chosen.output_lengths, emulated ? lengths{16} : lengths{100, 338}),
                given_or(chosen.repeats, 3)},
               into);
  } else {
    run_allreduce(kind, allreduce_defaults(chosen, kind.host), into);
  }
}

// `startup` and `decode` each improve their part of one profile, as long as it is of this model and device.
profile earlier_profile(const std::string& path, const engine& kind) {
  profile times = access(path.c_str(), F_OK) == 0 ? load_profile(path) : profile();
  if (times.model == kind.settings.name && times.origin == kind.origin()) return times;
  return {.model = kind.settings.name, .origin = kind.origin()};
}

// Files that an earlier run left would pass for this one's.
void remove_earlier_results(const std::string& folder) {
  std::vector<std::string> names{"comparison.csv", "ttft-cdf.csv"};
  for (const sheet* kind : all_sheets()) names.push_back(fmt::format("{}-table.csv", kind->name));
  for (const std::string& name : names) std::filesystem::remove(std::filesystem::path(folder) / name);
}

void keep(const eval_options& chosen, findings& made, const std::string& profile_path) {
  if (made.found.series.empty() && made.found.rows.empty()) return;
  const std::string folder = folder_of(chosen) + '/' + chosen.experiment;
  const results beside = published_beside(made.found);
  results shown = made.found;
  shown.notes.insert(shown.notes.end(), made.failures.begin(), made.failures.end());
  remove_earlier_results(folder);
  for (const auto& [name, text] : made.files) save_file(fmt::format("{}/{}", folder, name), text);
  save_report(shown, beside, folder);
  if (!profile_path.empty()) {
    save_file(profile_path, profile_json(made.times));
    log_line("wrote " + profile_path + ", for `medusa eval simulate --profile`");
  }
  for (const sheet* kind : all_sheets()) {
    if (made.found.rows.contains(kind)) print(sheet_text(*kind, made.found.rows.at(kind)) + '\n');
  }
  print_series(chosen, made.found, beside);
}

int run_live(eval_options chosen, const std::string& scratch) {
  make_folder(folder_of(chosen) + '/' + chosen.experiment);  // fails before the work rather than after it
  if (chosen.emulate) put_emulator_on_library_path();
  machine host =
      examine_machine(chosen.emulate ? emulator_folder_for_loader() + "/libcuda.so.1" : "libcuda.so.1");
  host.emulated |= chosen.emulate;
  chosen.engine.programs = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  session owner(scratch, [] { return wait_for_stop_request({}); });
  engine kind(owner, host, chosen.engine);

  const bool has_profile = chosen.experiment == "startup" || chosen.experiment == "decode";
  const std::string profile_path = has_profile ? folder_of(chosen) + "/profile.json" : "";
  findings made{.times = earlier_profile(profile_path, kind)};
  try {
    run_experiment(chosen, kind, made);
  } catch (const interruption&) {
    made.failures.emplace_back("interrupted, and every worker is stopped. Any results are those so far");
  } catch (const error& problem) {
    made.failures.emplace_back(problem.what());
  }
  keep(chosen, made, profile_path);
  for (const std::string& failure : made.failures) log_line(failure);
  return made.failures.empty() ? 0 : failure_status;
}

}  // namespace

int evaluate(std::vector<std::string> arguments) {
  int status = 0;
  const std::optional<eval_options> chosen = parse_eval_arguments(std::move(arguments), status);
  if (!chosen) return status;
  if (chosen->experiment.empty()) return simulate_figures(*chosen);
  if (chosen->experiment == "simulate") return simulate_given(*chosen);
  if (chosen->experiment == "fit") return fit(*chosen);
  if (chosen->experiment == "report") return report(*chosen);
  return supervise([&](const std::string& scratch) { return run_live(*chosen, scratch); });
}

}  // namespace medusa::cli
