// The helpers that the subcommands of `medusa eval` share.
#include <fmt/core.h>

#include <algorithm>

#include "cli/eval/commands.hpp"
#include "cli/output.hpp"
#include "evaluation/report/report.hpp"
#include "support/text.hpp"

namespace medusa::cli {

using namespace eval;

std::string folder_of(const eval_options& chosen) {
  return given_or<std::string>(chosen.folder, "medusa-eval");
}

std::vector<trace> loads_of(const eval_options& chosen, const std::vector<double>& default_rates,
                            bool shortens) {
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

}  // namespace medusa::cli
