// The live experiments. Each adds to `into` as it goes, so that its results so far are kept if it throws.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "evaluation/autoscaler.hpp"
#include "evaluation/input/trace.hpp"
#include "evaluation/live/engine.hpp"
#include "evaluation/results.hpp"
#include "evaluation/simulation/profile.hpp"

namespace medusa::eval {

struct experiment_results {
  results found;
  std::map<std::string, std::string> files;  // further files to save beside the report, by name
  profile times;
  std::vector<std::string> failures;  // messages that make the command fail after it has saved the results

  void note_not_run(std::string_view mode) { found.notes.push_back(std::string(mode) + ": not run"); }
};

[[nodiscard]] inline double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return *percentile(values, values.size(), 0.5);
}

struct ttft_settings {
  std::vector<trace> loads;
  policy scheduling;
  int repeats = 1;
  int spares = 0;  // pre-spawned servers for each slot
  std::uint64_t seed = 1;
};
void run_ttft(engine& tested, const ttft_settings& settings, experiment_results& into);

struct startup_settings {
  int repeats = 3;
  bool prespawned = false;  // the sample engine is pre-spawned even without this
};
void run_startup(engine& tested, const startup_settings& settings, experiment_results& into);

struct decode_settings {
  std::vector<int> batches;
  std::vector<int> prompt_lengths;
  std::vector<int> output_lengths;
  int repeats = 3;
};
void run_decode(engine& tested, const decode_settings& settings, experiment_results& into);
// Measures decoding on one server, which must be ready.
void measure_decode(const engine& tested, const server& target, bool graphs, const decode_settings& settings,
                    experiment_results& into);

struct allreduce_settings {
  std::vector<int> ranks;
  std::vector<int> sizes;  // in elements
  std::vector<std::string> backends;
  int repeats = 20;
};
void run_allreduce(engine& tested, const allreduce_settings& settings, experiment_results& into);

}  // namespace medusa::eval
