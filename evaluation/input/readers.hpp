// Reads our results, the files of the paper's artifact, and public measurements. A file's format is
// recognised from its contents, never from its name.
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

// The state of reading one file, which the readers of its tables share.
struct reading {
  std::string quoted;                          // "quoted from FILE", the origin of results that state none
  std::map<std::string, std::string> origins;  // by series, from the file's comments
  // By model and mode, the row of the loading sheet that both tables of Figure 7 fill in.
  std::map<std::pair<std::string, std::string_view>, std::size_t> figure_7_rows;
  results found;

  // Adds a row to a sheet, with `quoted` as its origin.
  void add(const sheet& kind, cells row);
  // Returns the name of a row's model or series. Throws if the cell holds none.
  [[nodiscard]] const std::string& name_of(const table& source, const table_row& row,
                                           std::size_t column) const;
  [[nodiscard]] std::string origin_of(const table& source, const table_row& row,
                                      const std::string& name = {}) const;
};

// The readers in ttft_readers.cpp.
void read_cdf(const table& source, reading& into);
void read_summary(const table& source, reading& into);
void read_requests(const table& source, reading& into);

// The readers in figure_readers.cpp, and the tests for the two headers that have no fixed column names.
void read_stages(const table& source, reading& into);
void read_loading(const table& source, reading& into);
void read_decode(const table& source, reading& into);
void read_offline(const table& source, reading& into);
void read_nodes(const table& source, reading& into);
[[nodiscard]] bool is_decode_header(const table& source);
[[nodiscard]] bool is_nodes_header(const table& source);

}  // namespace medusa::eval
