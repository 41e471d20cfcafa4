// Finds the tables in a text, and splits them into rows and cells.
#include <algorithm>
#include <array>

#include "evaluation/input/table.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

constexpr std::size_t none = std::string_view::npos;

// Splits the record at the start of `text`, and removes it from `text`. A cell in quotes may hold several
// lines. Returns nothing if a quote is never closed. A quote in the middle of a later line's cell does not
// close it: two stray quotes would otherwise swallow the rows between them.
std::optional<cells> take_record(std::string_view& text, char separator) {
  const std::array<char, 3> stops{'\n', separator, separator == ' ' ? '\t' : separator};
  const auto skip_blanks = [&] {
    text.remove_prefix(std::min(text.find_first_not_of(separator == '\t' ? " " : " \t"), text.size()));
  };
  cells record;
  for (bool more = true; more;) {
    skip_blanks();
    std::string cell;
    while (separator != ' ' && text.starts_with('"')) {
      const std::size_t close = text.find('"', 1);
      if (close == none) return std::nullopt;
      const bool is_doubled = text.substr(close + 1).starts_with('"');
      cell += text.substr(1, is_doubled ? close : close - 1);
      text.remove_prefix(close + 1);
    }
    const std::size_t end = std::min(text.find_first_of({stops.data(), stops.size()}), text.size());
    if (cell.find('\n') != none && !trimmed(text.substr(0, end)).empty()) return std::nullopt;
    cell += text.substr(0, end);
    std::string_view value = trimmed(cell);
    if (value.starts_with('\'') && looks_like_formula(value.substr(1))) value.remove_prefix(1);
    if (separator != ' ' || !value.empty()) record.emplace_back(value);
    more = end < text.size() && text[end] != '\n';
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return record;
}

bool is_filled(const std::string& cell) { return !cell.empty(); }

// Whether the line has no words or numbers: it is empty, has only separators, or is a rule of dashes or the
// like.
bool is_blank_or_rule(std::string_view line) {
  while (true) {
    line.remove_prefix(std::min(line.find_first_not_of(" \t,;|\"'-=_:+"), line.size()));
    // The en dash, the em dash, and the characters for drawing boxes.
    constexpr std::array starts{"\u2013", "\u2014", "\xe2\x94", "\xe2\x95"};
    if (std::ranges::none_of(starts, [&](const char* start) { return line.starts_with(start); }))
      return line.empty();
    line.remove_prefix(std::min<std::size_t>(3, line.size()));
  }
}

// Our own files name the origin of every row. So such a row is data, whatever else it has or lacks.
bool states_origin(const table& open, const cells& values) {
  const std::optional<std::size_t> column = open.find({"origin"});
  return column && *column < values.size() && is_filled(values[*column]);
}

// pandas puts the heading of the rows' names on a line of its own, and a spreadsheet keeps it there.
bool is_heading_of_row_names(const table& open, std::string_view line) {
  const cells values = take_record(line, open.separator).value_or(cells());
  if (!open.rows.empty() || std::ranges::count_if(values, is_filled) != 1) return false;
  const auto column = static_cast<std::size_t>(std::ranges::find_if(values, is_filled) - values.begin());
  return open.separator == ' ' || (column < open.header.size() && open.header[column].empty());
}

// pandas prints a label before each row, with no heading over it. The first word of a name that holds a space
// looks the same. So if the header begins with a column of names, only a number can be such a label.
// A fraction is never one: it is the first value of a row in which a space marks thousands.
bool begins_with_row_label(const table& open, const cells& values) {
  const bool is_fraction = looks_like_number(values.front()) && values.front().find_first_of(".,") != none;
  return open.separator == ' ' && values.size() == open.header.size() + 1 && !is_fraction &&
         (looks_like_number(values.front()) || open.find({"model", "name", "series", "mode"}) != 0U);
}

// Removes the columns with neither a heading nor a value, such as a sheet's margin or Markdown's first bar.
// They would be taken for the column of row names, which has no heading either.
void remove_empty_columns(table& found) {
  for (std::size_t column = found.header.size(); column-- > 0;) {
    const auto has_value = [&](const table_row& row) {
      return column < row.values.size() && is_filled(row.values[column]);
    };
    if (is_filled(found.header[column]) || std::ranges::any_of(found.rows, has_value)) continue;
    const auto offset = static_cast<std::ptrdiff_t>(column);
    found.header.erase(found.header.begin() + offset);
    for (table_row& row : found.rows) {
      if (column < row.values.size()) row.values.erase(row.values.begin() + offset);
    }
  }
}

// An unquoted 1,200 splits in two, and pushes the row's last number into a column that otherwise holds text.
void refuse_split_thousands(const table& found) {
  const auto is_digits = [](const std::string& cell, std::size_t least) {
    return cell.size() >= least && cell.size() <= 3 && cell.find_first_not_of("0123456789") == none;
  };
  const auto may_be_split = [&](const std::string& high, const std::string& low) {
    return is_digits(high, 1) && is_digits(low, 3);
  };
  if (found.separator != ',') return;
  const auto ends_in_number = [&](const table_row& row) {
    return row.values.size() == found.header.size() && looks_like_number(row.values.back());
  };
  const auto ends_in_text = [&](const table_row& row) {
    return row.values.size() == found.header.size() && is_filled(row.values.back()) &&
           !is_missing(row.values.back()) && !ends_in_number(row);
  };
  if (std::ranges::count_if(found.rows, ends_in_text) < std::ranges::count_if(found.rows, ends_in_number))
    return;
  for (const table_row& row : found.rows) {
    const auto high = std::ranges::adjacent_find(row.values, may_be_split);
    if (!ends_in_number(row) || high == row.values.end()) continue;
    found.fail_at(row.line,
                  fmt::format("{0},{1} may be one number, since the row ends with a number where others "
                              "have text. If it is, write {0}{1}",
                              *high, *std::next(high)));
  }
}

// Finds how each column writes its numbers. A table's decimal mark is the one that more of its columns have,
// or else more of the file's. Counting columns keeps one with text like "0.12" from outvoting the real
// numbers.
void note_number_styles(std::vector<table>& tables) {
  const auto mark_for = [](int points_over_commas) {
    return points_over_commas > 0 ? '.' : points_over_commas < 0 ? ',' : '\0';
  };
  int in_file = 0;
  for (table& each : tables) {
    each.column_styles.resize(each.header.size());
    for (const table_row& row : each.rows) {
      for (std::size_t i = 0; i < row.values.size(); ++i) each.column_styles[i].add(row.values[i]);
    }
    int in_table = 0;
    for (const number_style& column : each.column_styles)
      in_table += static_cast<int>(column.has_decimal_point) - static_cast<int>(column.has_decimal_comma);
    each.decimal_mark = mark_for(in_table);
    in_file += in_table;
  }
  for (table& each : tables) {
    if (each.decimal_mark == 0) each.decimal_mark = mark_for(in_file);
  }
}

class table_splitter {
 public:
  table_splitter(const std::string& path, const std::function<bool(const table&)>& is_header)
      : path_(path), is_header_(is_header) {}

  std::vector<table> split(std::string_view text) {
    while (!text.empty()) {
      const std::string_view before = text;
      const std::string_view line = text.substr(0, text.find('\n'));
      const bool is_blank = is_blank_or_rule(line);
      const bool is_comment = is_a_comment(trimmed(line));
      if (is_blank || is_comment || !(take_row(text) || take_header(text))) {
        if (!is_blank && !is_comment) note_text(line);
        if (is_comment && tables_.empty()) take_commented_header(line);
        text.remove_prefix(std::min(line.size() + 1, text.size()));
      }
      line_ += std::count(before.begin(), before.end() - static_cast<std::ptrdiff_t>(text.size()), '\n');
    }
    if (stray_line_ != 0) {
      log_line(fmt::format("{}, line {}: skipped the text after the table: {}", path_, stray_line_,
                           in_quotes(stray_text_)));
    }
    std::ranges::for_each(tables_, remove_empty_columns);
    std::ranges::for_each(tables_, refuse_split_thousands);
    note_number_styles(tables_);
    return std::move(tables_);
  }

 private:
  // Not every line that begins with # is a comment: a row may begin with a spreadsheet's error, such as
  // #DIV/0!, or with an id, as the row before it does.
  [[nodiscard]] bool is_a_comment(std::string_view line) const {
    if (!line.starts_with('#')) return false;
    if (tables_.empty() || line.find(tables_.back().separator) == none) return true;
    const table& open = tables_.back();
    const bool follows_id = !open.rows.empty() && open.rows.back().values.front().starts_with('#') &&
                            take_record(line, open.separator).value_or(cells()).size() == open.header.size();
    return line.starts_with("# ") && !follows_id;
  }

  bool take_header(std::string_view& text) {
    const std::size_t length = std::min(text.find('\n'), text.size());
    for (const char separator : {'\t', ';', ',', '|', ' '}) {
      std::string_view line = text.substr(0, length);
      table found{.path = path_, .header_line = line_, .title = title_, .separator = separator};
      found.header = take_record(line, separator).value_or(cells());
      if (found.header.size() < 2 || !is_header_(found)) continue;
      // A header that is repeated, as on a new page, continues under the same title.
      if (title_.empty() && !tables_.empty()) found.title = tables_.back().title;
      tables_.push_back(std::move(found));
      stray_line_ = 0;
      title_.clear();
      text.remove_prefix(std::min(length + 1, text.size()));
      return true;
    }
    return false;
  }

  // numpy's savetxt writes its header as a comment.
  void take_commented_header(std::string_view line) {
    line.remove_prefix(line.find('#') + 1);
    take_header(line);
  }

  bool take_row(std::string_view& text) {
    if (tables_.empty()) return false;
    table& open = tables_.back();
    std::string_view rest = text;
    std::optional<cells> values = take_record(rest, open.separator);
    if (!values) open.fail_at(line_, "a quotation mark is never closed");
    if (!is_row(open, *values)) return false;
    if (const std::string skipped = why_skipped(open, *values); !skipped.empty()) {
      log_line(fmt::format("{}, line {}: skipped {}", path_, line_, skipped));
      text = rest;
      return true;
    }
    if (stray_line_ != 0) open.fail_at(stray_line_, in_quotes(stray_text_) + " is not a row of the table");
    while (values->size() > open.header.size() && values->back().empty()) values->pop_back();
    if (open.rows.empty() && begins_with_row_label(open, *values))
      open.header.insert(open.header.begin(), "");
    if (values->size() > open.header.size()) open.fail_for_width(line_, values->size());
    refuse_number_after_last_heading(open, *values);
    open.rows.push_back({line_, std::move(*values)});
    text = rest;
    return true;
  }

  // A sheet may have notes to the right of its table. A number there shows that the row's cells have shifted,
  // as a decimal comma makes them do in a file that commas separate.
  void refuse_number_after_last_heading(const table& open, const cells& values) const {
    const auto last_heading = std::find_if(open.header.rbegin(), open.header.rend(), is_filled);
    for (std::size_t column = open.header.rend() - last_heading; column < values.size(); ++column) {
      if (looks_like_number(values[column]))
        open.fail_at(line_, fmt::format("the number {} has no heading above it", in_quotes(values[column])));
    }
  }

  // Describes a row that is not data: one with no values, or one that sums up the others. Otherwise empty.
  [[nodiscard]] static std::string why_skipped(const table& open, const cells& values) {
    if (std::ranges::all_of(values, is_missing)) return "a row with no values";
    const std::string& label = *std::ranges::find_if(values, is_filled);
    const bool sums_up = !open.rows.empty() && names_a_total(label) && !states_origin(open, values);
    return sums_up ? "the row called " + in_quotes(label) : "";
  }

  // Tells a row of the open table, even a damaged one, from a title, a note or the next header.
  [[nodiscard]] bool is_row(const table& open, const cells& values) const {
    if (open.separator == ' ') {
      if (values.size() < 2) return false;
      if (looks_like_number(values.back()) || is_missing(values.back())) return true;
      const auto numbers = static_cast<std::size_t>(std::ranges::count_if(values, looks_like_number));
      return values.size() >= open.header.size() && 2 * numbers >= values.size();
    }
    if (std::ranges::any_of(values, looks_like_number)) return true;
    // A row of only words under the header gives units. They may not be the ones that we assume, so it is
    // refused.
    const auto says_missing = [](const std::string& each) { return is_filled(each) && is_missing(each); };
    if (open.rows.empty() && std::ranges::none_of(values, says_missing) && !states_origin(open, values))
      return false;
    return std::ranges::count_if(values, is_filled) > 1 &&
           !is_header_({.path = path_, .header_line = line_, .header = values});
  }

  // Notes a line that is neither a row nor a header. Such text may come before a header or end the file. If a
  // row follows it, it may be a damaged row itself, and take_row refuses the file.
  void note_text(std::string_view line) {
    if (!tables_.empty() && is_heading_of_row_names(tables_.back(), line)) return;
    title_ = trimmed(line);
    if (tables_.empty() || stray_line_ != 0) return;
    stray_line_ = line_;
    stray_text_ = title_;
  }

  const std::string& path_;
  const std::function<bool(const table&)>& is_header_;
  std::vector<table> tables_;
  std::size_t line_ = 1;
  std::string title_;
  std::size_t stray_line_ = 0;  // the first line of text since the last row or header, or 0
  std::string stray_text_;
};

}  // namespace

std::vector<table> split_tables(const std::string& path, std::string_view text,
                                const std::function<bool(const table&)>& is_header) {
  return table_splitter(path, is_header).split(text);
}

}  // namespace medusa::eval
