// The checks of `medusa doctor --self-test`, and what comes of them.
#pragma once

#include <string>
#include <vector>

namespace medusa::cli {

struct test_case {
  std::string name;
  std::string group;    // one of self_test/protocol.hpp, or "doctor"
  std::string feature;  // what a failure affects
};

enum class test_outcome { passed, skipped, failed };

struct test_result {
  test_case check;
  test_outcome outcome = test_outcome::passed;
  std::string detail;  // why it failed or was skipped, or else a note
  // The last lines of the start that failed. Medusa wrote those of `log`, and anything may have written the
  // others.
  std::vector<std::string> log;
  std::vector<std::string> other_output;
};

using test_results = std::vector<test_result>;

}  // namespace medusa::cli
