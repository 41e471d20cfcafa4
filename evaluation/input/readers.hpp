// Reads our results, the files of the paper's artifact, and public measurements. A file's contents tell
// its format, never its name.
#pragma once

#include <string>
#include <vector>

#include "evaluation/input/table.hpp"
#include "evaluation/results.hpp"

namespace medusa::eval {

// A folder stands for the result files in it and below it.
[[nodiscard]] results read_results(const std::vector<std::string>& paths);
// The rows of Figures 8 and 10 that come with the program.
[[nodiscard]] results published_results();

// For the formats' readers.
struct reading {
  std::string quoted;                          // the origin of what states none
  std::map<std::string, std::string> origins;  // by series, from the file's comments
  results found;

  [[nodiscard]] std::string origin_of(const table& source, const table_row& row,
                                      const std::string& name = {}) const;
};

void read_cdf(const table& source, reading& into);
void read_summary(const table& source, reading& into);
void read_requests(const table& source, reading& into);

}  // namespace medusa::eval
