// A discrete-event model of the TTFT experiment.
//
// A worker loads, and then runs steps back to back. If a request waits and the batch has room, the step
// prefills that one request, which gives its first token. Otherwise it decodes one token for the whole batch.
#pragma once

#include <string_view>
#include <vector>

#include "evaluation/autoscaler.hpp"
#include "evaluation/input/trace.hpp"
#include "evaluation/results.hpp"
#include "evaluation/simulation/profile.hpp"

namespace medusa::eval {

struct simulation {
  std::vector<double> ttft;  // in the trace's order
  double seconds = 0;        // until the last slot is free
  int cold_starts = 0;
};

// Workers are spawned beforehand unless `with_process_start`. Throws if the profile lacks the mode.
[[nodiscard]] simulation simulate(const profile& times, std::string_view mode, const trace& load,
                                  const policy& chosen, bool with_process_start = false);

[[nodiscard]] ttft_series series_of(simulation run, const profile& times, std::string_view mode,
                                    const trace& load);

// The prefill time that brings the simulated deciles nearest to those of the series that the profile's
// model has at the trace's rate. Throws if `known` has no such series.
[[nodiscard]] prefill_time fit_prefill(profile times, const trace& load, const policy& chosen,
                                       const std::vector<ttft_series>& known);

}  // namespace medusa::eval
