// The subcommands of `medusa eval`, which docs/evaluation.md describes, and the helpers that they share.
#pragma once

#include <string>
#include <vector>

#include "cli/eval/options.hpp"
#include "evaluation/input/trace.hpp"
#include "evaluation/results.hpp"

namespace medusa::cli {

// Each subcommand returns its exit status, or throws an error.
int simulate_figures(const eval_options& chosen);  // `medusa eval` with no subcommand
int simulate_given(const eval_options& chosen);
int fit(const eval_options& chosen);
int report(const eval_options& chosen);
// Runs `ttft`, `startup`, `decode` or `allreduce`. Call it under supervise(), which provides the folder.
int run_live(eval_options chosen, const std::string& temporary_folder);

// Returns an option's value, or `otherwise` if the option was not given.
template <typename Value>
Value given_or(const Value& given, const Value& otherwise) {
  return given == Value() ? otherwise : given;
}

// The folder that results are written to.
[[nodiscard]] std::string folder_of(const eval_options& chosen);

// Reads the traces that --trace names, or else generates one for each rate. With `shortens`, generated traces
// are brief and have short requests, because the emulator would take hours over ShareGPT's lengths.
[[nodiscard]] std::vector<eval::trace> loads_of(const eval_options& chosen,
                                                const std::vector<double>& default_rates,
                                                bool shortens = false);

// In both of these, `beside` holds other results, such as the paper's, that `found` is compared with.
void print_series(const eval_options& chosen, const eval::results& found, const eval::results& beside);
void save_report(const eval::results& found, const eval::results& beside, const std::string& folder);

}  // namespace medusa::cli
