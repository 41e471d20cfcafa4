// What the self-test tells the user: a line for each check, and a file for a bug report.
#pragma once

#include "cli/self_test/redaction.hpp"
#include "cli/self_test/results.hpp"
#include "support/file.hpp"

namespace medusa::cli {

class test_report {
 public:
  // Throws if the file cannot be written. Make it before changing any variable, since it notes their values
  // in order to keep them out of the file.
  test_report(const std::string& path, bool is_emulated);

  // Prints the check's line.
  void add(const test_result& result);
  // Writes the file and prints the summary. `is_complete` is false if some checks could not be tried.
  void finish(bool is_complete, double seconds) const;

  [[nodiscard]] std::size_t count(test_outcome outcome) const;

 private:
  [[nodiscard]] std::string text(bool is_complete, double seconds) const;

  file target_;
  bool is_emulated_;
  redactor redact_;
  std::vector<std::string> variables_set_;
  test_results results_;
};

}  // namespace medusa::cli
