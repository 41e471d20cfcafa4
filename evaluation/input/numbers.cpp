#include "evaluation/input/numbers.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "evaluation/input/text.hpp"

namespace medusa::eval {
namespace {

constexpr std::size_t none = std::string_view::npos;

bool is_digit(char each) { return each >= '0' && each <= '9'; }

char other_mark(char mark) { return mark == '.' ? ',' : '.'; }

// Whether `mark` could separate thousands in these digits: "1,234" and "12,345,678", but not "0,123" or
// "1,23".
bool is_grouped(std::string_view digits, char mark) {
  const std::size_t first = digits.find(mark);
  if (first == 0 || first > 3 || digits.front() == '0' || (digits.size() - first) % 4 != 0) return false;
  for (std::size_t i = 0; i < digits.size(); ++i) {
    if (i >= first && (i - first) % 4 == 0 ? digits[i] != mark : !is_digit(digits[i])) return false;
  }
  return true;
}

// Returns the only decimal mark that the cell can be read with, or 0 if it can be read with either.
char evident_mark(std::string_view cell) {
  if (cell.starts_with('+')) cell.remove_prefix(1);
  const std::size_t last = cell.find_last_of(".,");
  if (last == none || !looks_like_number(cell)) return 0;
  const char mark = cell[last];
  if (cell.find(mark) != last) return is_grouped(cell, mark) ? other_mark(mark) : '\0';
  return is_grouped(cell, mark) ? '\0' : mark;
}

// The next two functions choose the decimal mark for an ambiguous cell whose column shows none. `mark` is the
// one mark in the cell.

// A count has no fraction, so "1.363" is 1363. But "2.000" could also be 2, from a program that gives every
// number three decimals. Such a program writes no bare integers.
char mark_for_count(std::string_view cell, char mark, const number_context& context) {
  const bool could_be_whole = cell.ends_with("000");
  if (context.table_mark == mark) {
    // The table says that the cell has a fraction. Believe that only if the column looks like it too.
    const bool has_padded_zeros = could_be_whole && !context.column.has_bare_integer;
    const bool is_mean_in_plain_csv = !could_be_whole && context.separator == ',';
    return has_padded_zeros || is_mean_in_plain_csv ? mark : '\0';
  }
  const bool separates_thousands = context.table_mark != 0 || !could_be_whole ||
                                   context.column.has_bare_integer ||
                                   (mark == ',' && context.separator != ';');
  return separates_thousands ? other_mark(mark) : '\0';
}

// Spreadsheets separate cells with semicolons where decimals have a comma, and use tabs in every country.
char mark_for_measurement(char mark, const number_context& context) {
  if (mark == ',' && context.separator == ';') return context.table_mark == '.' ? '\0' : ',';
  if (context.table_mark != 0) return context.table_mark;
  const bool point_may_separate_thousands =
      context.separator == ';' || (context.separator == '\t' && context.column.has_bare_integer);
  return mark == ',' || point_may_separate_thousands ? '\0' : '.';
}

}  // namespace

bool is_missing(std::string_view cell) {
  constexpr std::array words{"notavailable", "na", "nan", "null", "none", "notrun"};
  if (cell.find_first_not_of('-') == none || cell == "\u2013" || cell == "\u2014") return true;
  return !is_digit(cell.front()) && std::ranges::count(words, plain_name(cell)) != 0;
}

bool looks_like_number(std::string_view cell) {
  return cell.find_first_not_of("0123456789.,+-eE' ") == none && std::ranges::any_of(cell, is_digit);
}

void number_style::add(std::string_view cell) {
  if (std::ranges::all_of(cell, is_digit)) {
    has_bare_integer |= !cell.empty();
  } else if (const char mark = evident_mark(cell)) {
    (mark == '.' ? has_decimal_point : has_decimal_comma) = true;
  }
}

char decimal_mark_for(std::string_view cell, const number_context& context) {
  const std::size_t place = cell.find_first_of(".,");
  if (place == none) return '.';
  if (const char mark = evident_mark(cell)) return mark;
  if (!looks_like_number(cell) || cell.find_last_of(".,") != place) return '.';  // no mark makes it a number
  const number_style& column = context.column;
  if (column.has_decimal_point) return column.has_decimal_comma ? '\0' : '.';
  if (column.has_decimal_comma) return ',';
  return context.is_count ? mark_for_count(cell, cell[place], context)
                          : mark_for_measurement(cell[place], context);
}

std::optional<double> to_number(std::string cell, char decimal_mark) {
  if (cell.starts_with('+')) cell.erase(0, 1);
  const std::size_t whole_length = std::min(cell.find(decimal_mark), cell.size());
  for (const char mark : {other_mark(decimal_mark), ' ', '\''}) {
    if (!is_grouped(std::string_view(cell).substr(0, whole_length), mark)) continue;
    std::erase(cell, mark);
    break;
  }
  if (cell.find(other_mark(decimal_mark)) != none) return std::nullopt;
  std::ranges::replace(cell, decimal_mark, '.');
  double value = 0;
  const auto [end, status] = std::from_chars(cell.data(), cell.data() + cell.size(), value);
  const bool is_number = status == std::errc() && end == cell.data() + cell.size() && std::isfinite(value);
  return is_number ? std::optional(value) : std::nullopt;
}

}  // namespace medusa::eval
