// The subcommands of `medusa eval` that start an engine and measure it.
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "cli/commands.hpp"
#include "cli/eval/commands.hpp"
#include "cli/installation.hpp"
#include "cli/output.hpp"
#include "cli/supervisor.hpp"
#include "evaluation/live/experiments.hpp"
#include "evaluation/report/report.hpp"
#include "support/text.hpp"

namespace medusa::cli {
namespace {

using namespace eval;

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

// An engine usually fills its GPU's memory. So unless --slots is given, there is at most one slot for each
// GPU.
policy live_policy(const eval_options& chosen, const engine& tested, experiment_results& into) {
  policy live = chosen.policy;
  const auto gpus = static_cast<int>(tested.settings.gpus.size());
  if (chosen.slots_given || tested.host.emulated || tested.host.gpus == 0 || gpus >= live.slots) return live;
  live.slots = gpus;
  into.found.notes.push_back(fmt::format("{}, one for each GPU; the paper has 4", count_text(gpus, "slot")));
  return live;
}

void run_experiment(const eval_options& chosen, engine& tested, experiment_results& into) {
  using lengths = std::vector<int>;
  const bool emulated = tested.host.emulated;
  if (chosen.experiment == "ttft") {
    const std::vector<trace> loads = loads_of(chosen, {2}, emulated);
    for (const trace& load : loads) {
      std::string stem = fmt::format("trace-qps{:g}", load.rate);
      while (into.files.contains(stem + ".csv")) stem += '+';  // two loads may have one rate
      into.files[stem + ".csv"] = trace_csv(load);
    }
    run_ttft(tested,
             {loads, live_policy(chosen, tested, into), given_or(chosen.repeats, 1),
              chosen.prespawn ? chosen.spares : 0, chosen.seed},
             into);
  } else if (chosen.experiment == "startup") {
    run_startup(tested, {given_or(chosen.repeats, 3), chosen.prespawn}, into);
  } else if (chosen.experiment == "decode") {
    run_decode(tested,
               {given_or(chosen.batches, {1, 8, 16}),
                given_or(chosen.prompt_lengths, emulated ? lengths{8, 32} : lengths{20, 161, 1000}),
                given_or(chosen.output_lengths, emulated ? lengths{16} : lengths{100, 338}),
                given_or(chosen.repeats, 3)},
               into);
  } else {
    run_allreduce(tested, allreduce_defaults(chosen, tested.host), into);
  }
}

// `startup` and `decode` each measure a part of one profile. Returns the saved profile to add to, or an empty
// one if the saved one is of another model or device.
profile earlier_profile(const std::string& path, const engine& tested) {
  profile times = access(path.c_str(), F_OK) == 0 ? load_profile(path) : profile();
  if (times.model == tested.settings.name && times.origin == tested.origin()) return times;
  return {.model = tested.settings.name, .origin = tested.origin()};
}

// Removes the result files that a run does not always write, so that old ones are not taken for this run's.
void remove_earlier_results(const std::string& folder) {
  std::vector<std::string> names{"comparison.csv", "ttft-cdf.csv"};
  for (const sheet* kind : all_sheets()) names.push_back(fmt::format("{}-table.csv", kind->name));
  for (const std::string& name : names) std::filesystem::remove(std::filesystem::path(folder) / name);
}

void save_and_print(const eval_options& chosen, experiment_results& made, const std::string& profile_path) {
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

}  // namespace

int run_live(eval_options chosen, const std::string& temporary_folder) {
  make_folder(folder_of(chosen) + '/' + chosen.experiment);  // to fail now, and not after the measuring
  if (chosen.emulate) put_emulator_on_library_path();
  machine host =
      examine_machine(chosen.emulate ? emulator_folder_for_loader() + "/libcuda.so.1" : "libcuda.so.1");
  host.emulated |= chosen.emulate;
  chosen.engine.programs = program_folder();
  live_harness harness(temporary_folder, [] { return wait_for_stop_request({}); });
  engine tested(harness, host, chosen.engine);

  const bool has_profile = chosen.experiment == "startup" || chosen.experiment == "decode";
  const std::string profile_path = has_profile ? folder_of(chosen) + "/profile.json" : "";
  experiment_results made{.times = earlier_profile(profile_path, tested)};
  try {
    run_experiment(chosen, tested, made);
  } catch (const interruption&) {
    made.failures.emplace_back("interrupted, and every worker is stopped. Any results are those so far");
  } catch (const error& problem) {
    made.failures.emplace_back(problem.what());
  }
  save_and_print(chosen, made, profile_path);
  for (const std::string& failure : made.failures) log_line(failure);
  return made.failures.empty() ? 0 : failure_status;
}

}  // namespace medusa::cli
