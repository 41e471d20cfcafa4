#include "evaluation/input/table.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

// Says how to write an ambiguous number, such as "2.000", so that it has one meaning.
std::string ambiguity_text(const std::string& cell) {
  const std::size_t place = cell.find_first_of(".,");
  return fmt::format("where the {0} may mark decimals or thousands: write {1}.{2}0 or {1}{2}",
                     cell[place] == '.' ? "point" : "comma", cell.substr(0, place), cell.substr(place + 1));
}

double read_number(const table& source, const table_row& row, std::size_t column, bool is_count) {
  const std::string& cell = source.text(row, column);
  const auto refuse = [&](const std::string& cause) {
    source.fail_at(row.line, fmt::format("{} is {}, {}", source.header[column], in_quotes(cell), cause));
  };
  const char mark =
      decimal_mark_for(cell, {source.column_styles[column], source.decimal_mark, source.separator, is_count});
  if (mark == 0) refuse(ambiguity_text(cell));
  const std::optional<double> value = to_number(cell, mark);
  if (!value) refuse("which is not a number");
  if (*value < 0) refuse("which is negative");
  return *value;
}

}  // namespace

bool names_a_total(std::string_view label) {
  constexpr std::array words{"total",  "totals",  "subtotal", "grandtotal", "sum",    "summe",
                             "gesamt", "average", "avg",      "mean",       "median", "mittelwert"};
  return !looks_like_number(label) && std::ranges::count(words, plain_name(label)) != 0;
}

std::optional<std::size_t> table::find(names wanted) const {
  for (const std::string_view name : wanted) {
    std::optional<std::size_t> found;
    for (std::size_t i = 0; i < header.size(); ++i) {
      if (plain_name(header[i]) != plain_name(name)) continue;
      if (found && !name.empty() && !rows.empty())
        fail_at(header_line, "two columns are called " + header[i]);
      if (!found) found = i;
    }
    if (found) return found;
  }
  return std::nullopt;
}

std::size_t table::column(names wanted) const {
  const std::optional<std::size_t> found = find(wanted);
  if (!found) fail_at(header_line, fmt::format("the header has no column {}", *wanted.begin()));
  return *found;
}

const std::string& table::text(const table_row& row, std::size_t column) const {
  if (column >= row.values.size()) fail_at(row.line, "the row ends before its " + header[column]);
  // With spaces as the separator, an empty cell leaves no trace, and the later cells would be one column off.
  if (separator == ' ' && row.values.size() < header.size()) fail_for_width(row.line, row.values.size());
  return row.values[column];
}

std::optional<bool> table::yes_or_no(const table_row& row, std::size_t column) const {
  if (is_missing(text(row, column))) return std::nullopt;
  // A spreadsheet saves "true" and "false" in its own language.
  constexpr std::array yes{"yes", "y", "true", "1", "wahr", "vrai"};
  constexpr std::array no{"no", "n", "false", "0", "falsch", "faux"};
  const std::string word = plain_name(text(row, column));
  if (std::ranges::count(yes, word) != 0) return true;
  if (std::ranges::count(no, word) != 0) return false;
  fail_at(row.line,
          fmt::format("{} is {}, and must be yes or no", header[column], in_quotes(text(row, column))));
}

std::optional<double> table::count_or_missing(const table_row& row, std::size_t column) const {
  if (is_missing(text(row, column))) return std::nullopt;
  return read_number(*this, row, column, true);
}

std::optional<double> table::number_or_missing(const table_row& row, std::size_t column) const {
  if (is_missing(text(row, column))) return std::nullopt;
  return read_number(*this, row, column, false);
}

double table::number(const table_row& row, std::size_t column) const {
  if (is_missing(text(row, column))) fail_at(row.line, header[column] + " is missing");
  return read_number(*this, row, column, false);
}

std::int64_t table::whole_number(const table_row& row, std::size_t column, std::int64_t least,
                                 std::int64_t most) const {
  if (is_missing(text(row, column))) fail_at(row.line, header[column] + " is missing");
  const double value = read_number(*this, row, column, true);
  if (value != std::floor(value) || value < static_cast<double>(least) || value > static_cast<double>(most)) {
    fail_at(row.line, fmt::format("{} is {}, and must be a whole number from {} to {}", header[column],
                                  in_quotes(text(row, column)), least, most));
  }
  return static_cast<std::int64_t>(value);
}

void table::fail_at(std::size_t line, const std::string& cause) const {
  fail("{}, line {}: {}", path, line, cause);
}

void table::fail_for_width(std::size_t line, std::size_t width) const {
  fail_at(
      line,
      fmt::format(
          "the row has {} cells, and the header on line {} has {}{}", width, header_line, header.size(),
          separator == ' ' ? ". Where spaces separate the cells, none can be empty or hold a space" : ""));
}

}  // namespace medusa::eval
