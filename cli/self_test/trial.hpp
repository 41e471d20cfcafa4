// Runs the checks of one group in as few starts as possible, since each has to create a CUDA context.
#pragma once

#include <string>

#include "cli/self_test/results.hpp"

namespace medusa::cli {

struct trial_settings {
  std::string medusa;   // the command's path
  std::string program;  // the path of the self-test's program
  std::string folder;   // for temporary files
  double patience = 0;  // seconds that a step may take
};

// Returns a result for each check. Contract checks take one start. Graph checks take a normal start,
// `medusa capture` and `medusa run`. Those that fail are tried again apart, to find the ones at fault.
[[nodiscard]] test_results judge(const std::vector<test_case>& checks, const trial_settings& settings);

}  // namespace medusa::cli
