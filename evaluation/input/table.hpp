// Tables as people save them: in any common encoding, with any common separator, among titles and blank rows.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "evaluation/output.hpp"

namespace medusa::eval {

// The file as UTF-8 with "\n" after each line but maybe the last.
[[nodiscard]] std::string read_text(const std::string& path);

// Lower-case letters and digits only. Column names are compared in this form.
[[nodiscard]] std::string plain_name(std::string_view name);

struct table_row {
  std::size_t line = 0;
  cells values;
};

// Every error names the file, the line and the cause.
struct table {
  using names = std::initializer_list<std::string_view>;

  std::string path;
  std::size_t header_line = 0;
  std::string title;  // the line of text before the header
  cells header;       // a column of row names that has no heading is called ""
  std::vector<table_row> rows;
  char separator = ',';   // ' ' for runs of spaces
  char decimal_mark = 0;  // 0 if no number shows it

  // The column that has one of these names.
  [[nodiscard]] std::optional<std::size_t> find(names wanted) const;
  [[nodiscard]] std::size_t column(names wanted) const;

  [[nodiscard]] const std::string& text(const table_row& row, std::size_t column) const;
  // None of the numbers is negative. "Not-Available", "NaN", an empty cell and the like are missing.
  [[nodiscard]] std::optional<double> number_or_missing(const table_row& row, std::size_t column) const;
  [[nodiscard]] double number(const table_row& row, std::size_t column) const;
  [[nodiscard]] std::int64_t whole_number(const table_row& row, std::size_t column, std::int64_t least,
                                          std::int64_t most) const;

  [[noreturn]] void fail_at(std::size_t line, const std::string& cause) const;
};

// `is_header` sees a table with no rows yet. Each header begins a table, and text before one is skipped.
[[nodiscard]] std::vector<table> split_tables(const std::string& path, std::string_view text,
                                              const std::function<bool(const table&)>& is_header);

}  // namespace medusa::eval
