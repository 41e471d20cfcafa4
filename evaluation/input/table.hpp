// Tables as people save them: in any common encoding, with any common separator, among titles and blank rows.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "evaluation/input/numbers.hpp"
#include "evaluation/input/text.hpp"
#include "evaluation/output.hpp"

namespace medusa::eval {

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
  char decimal_mark = 0;  // the one that most columns show, or 0
  std::vector<number_style> column_styles;

  // Both look for a column with one of these names, trying them in order. `column` throws if there is none.
  [[nodiscard]] std::optional<std::size_t> find(names wanted) const;
  [[nodiscard]] std::size_t column(names wanted) const;

  [[nodiscard]] const std::string& text(const table_row& row, std::size_t column) const;
  // Returns nothing if the value is missing (see is_missing).
  [[nodiscard]] std::optional<bool> yes_or_no(const table_row& row, std::size_t column) const;

  // These throw if the number is negative or ambiguous. A count is usually whole, which helps to read
  // "1.024".
  [[nodiscard]] std::optional<double> count_or_missing(const table_row& row, std::size_t column) const;
  [[nodiscard]] std::optional<double> number_or_missing(const table_row& row, std::size_t column) const;
  [[nodiscard]] double number(const table_row& row, std::size_t column) const;
  [[nodiscard]] std::int64_t whole_number(const table_row& row, std::size_t column, std::int64_t least,
                                          std::int64_t most) const;

  [[noreturn]] void fail_at(std::size_t line, const std::string& cause) const;
  // Fails because a row has `width` cells, and the header has another number.
  [[noreturn]] void fail_for_width(std::size_t line, std::size_t width) const;
};

// Whether a row or column with this label sums up the others, as "Total" and "Mean" do.
[[nodiscard]] bool names_a_total(std::string_view label);

// Finds the tables in a text. `is_header` is asked about each line that could be a header, which it gets as a
// table with no rows. Each header begins a new table, and text before a header is skipped.
[[nodiscard]] std::vector<table> split_tables(const std::string& path, std::string_view text,
                                              const std::function<bool(const table&)>& is_header);

}  // namespace medusa::eval
