// The live experiments. Each adds to its findings as it goes, so that they are kept if it throws.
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

struct findings {
  results found;
  std::map<std::string, std::string> files;  // contents by name, besides the report's
  profile times;
  std::vector<std::string> failures;  // these fail the command, though it ran to its end

  void note_not_run(std::string_view mode) { found.notes.push_back(std::string(mode) + ": not run"); }
};

[[nodiscard]] inline double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return *percentile(values, values.size(), 0.5);
}

struct ttft_settings {
  std::vector<trace> loads;
  policy chosen;
  int repeats = 1;
  int spares = 0;  // pre-spawned servers for each slot
  std::uint64_t seed = 1;
};
void run_ttft(engine& kind, const ttft_settings& settings, findings& into);

struct startup_settings {
  int repeats = 3;
  bool prespawned = false;  // the sample engine always is
};
void run_startup(engine& kind, const startup_settings& settings, findings& into);

struct decode_settings {
  std::vector<int> batches;
  std::vector<int> prompt_lengths;
  std::vector<int> output_lengths;
  int repeats = 3;
};
void run_decode(engine& kind, const decode_settings& settings, findings& into);
// Measures on a server that is ready.
void measure_decode(const engine& kind, const server& target, bool graphs, const decode_settings& settings,
                    findings& into);

struct allreduce_settings {
  std::vector<int> ranks;
  std::vector<int> sizes;  // in elements
  std::vector<std::string> backends;
  int repeats = 20;
};
void run_allreduce(engine& kind, const allreduce_settings& settings, findings& into);

}  // namespace medusa::eval
