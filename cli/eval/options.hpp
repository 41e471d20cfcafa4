// The command line of `medusa eval`. An empty list or a 0 means that the option was not given, so the
// subcommand chooses its default.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "evaluation/autoscaler.hpp"
#include "evaluation/live/engine.hpp"

namespace medusa::cli {

struct eval_options {
  std::string experiment;  // the subcommand, or empty if there is none
  std::string folder;
  bool json = false;
  std::vector<std::string> files;  // result files to report on, or to compare with

  std::vector<std::string> traces;
  std::vector<double> rates;
  double seconds = 0;
  int requests = 0;
  std::uint64_t seed = 1;
  int longest_prompt = 0;
  int longest_output = 0;
  eval::policy policy;
  bool slots_given = false;

  std::vector<std::string> profiles;
  bool with_process_start = false;

  eval::engine_settings engine;
  bool emulate = false;
  int repeats = 0;
  bool prespawn = false;
  int spares = 2;
  std::vector<int> batches;
  std::vector<int> prompt_lengths;
  std::vector<int> output_lengths;
  std::vector<int> ranks;
  std::vector<int> sizes;
  std::vector<std::string> backends;
};

// Returns nothing if it has printed the help or a usage error, and then sets `status` to the exit status.
[[nodiscard]] std::optional<eval_options> parse_eval_arguments(std::vector<std::string> arguments,
                                                               int& status);

}  // namespace medusa::cli
