// Numbers as people write them in a table's cells.
//
// A point or a comma may mark decimals or separate thousands. Most numbers show which: "0,25" and "1.234,5"
// have a decimal comma. A number such as "2.000" is ambiguous, and the cells around it have to decide.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace medusa::eval {

// Whether the cell says that it has no value: it is empty, a dash, "NaN", "Not-Available" or the like.
[[nodiscard]] bool is_missing(std::string_view cell);
// Whether the cell has only the characters of a number. It may still not be a valid one.
[[nodiscard]] bool looks_like_number(std::string_view cell);

// How the numbers in a column are written.
struct number_style {
  bool has_decimal_point = false;  // whether a cell can only be read with a decimal point
  bool has_decimal_comma = false;
  bool has_bare_integer = false;  // whether a cell has digits and nothing else

  void add(std::string_view cell);
};

// What is known about a cell, apart from its text.
struct number_context {
  number_style column;
  char table_mark = 0;    // the decimal mark of the table as a whole, or 0 if it is not known
  char separator = ',';   // between the table's cells
  bool is_count = false;  // whether the column counts things, such as tokens
};

// Returns the decimal mark to read the cell with, or 0 if the cell is ambiguous and nothing decides it.
[[nodiscard]] char decimal_mark_for(std::string_view cell, const number_context& context);
// Returns nothing unless the whole cell is a finite number.
[[nodiscard]] std::optional<double> to_number(std::string cell, char decimal_mark);

}  // namespace medusa::eval
