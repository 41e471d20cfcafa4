#include "evaluation/input/table.hpp"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "support/error.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace medusa::eval {
namespace {

constexpr std::size_t none = std::string_view::npos;

bool is_digit(char each) { return each >= '0' && each <= '9'; }

std::optional<std::string> to_utf8(std::string bytes, const char* encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (converter == reinterpret_cast<iconv_t>(-1)) return std::nullopt;
  std::string text(bytes.size() * 3, '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  return unread == 0 ? std::optional(text) : std::nullopt;
}

std::optional<std::string> decoded(const std::string& bytes) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) return to_utf8(bytes, "UTF-16");
  if (bytes.size() > 1 && bytes[1] == '\0') return to_utf8(bytes, "UTF-16LE");
  if (std::optional<std::string> text = to_utf8(bytes, "UTF-8")) return text;
  return to_utf8(bytes, "WINDOWS-1252");
}

std::string_view trimmed(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t");
  return first == none ? "" : text.substr(first, text.find_last_not_of(" \t") + 1 - first);
}

// Splits the record at the start of `text`, and removes it. A cell in quotes may hold several lines.
// Nothing if a quote is never closed.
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
    cell += text.substr(0, end);
    std::string_view value = trimmed(cell);
    if (value.starts_with('\'') && looks_like_formula(value.substr(1))) value.remove_prefix(1);
    if (separator != ' ' || !value.empty()) record.emplace_back(value);
    more = end < text.size() && text[end] != '\n';
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return record;
}

bool is_missing(std::string_view cell) {
  constexpr std::array words{"notavailable", "na", "nan", "null", "none", "notrun"};
  if (cell.empty() || cell == "-") return true;
  return !is_digit(cell.front()) && std::ranges::count(words, plain_name(cell)) != 0;
}

bool is_footer(std::string_view first_cell) {
  constexpr std::array words{"total", "grandtotal", "sum", "average", "mean"};
  return !first_cell.empty() && !is_digit(first_cell.front()) &&
         std::ranges::count(words, plain_name(first_cell)) != 0;
}

bool looks_like_number(std::string_view cell) {
  return cell.find_first_not_of("0123456789.,+-eE' ") == none && std::ranges::any_of(cell, is_digit);
}

// Whether the marks could separate thousands: "1,234" and "12,345,678", but not "0,123" or "1,23".
bool is_grouped(std::string_view digits, char mark) {
  const std::size_t first = digits.find(mark);
  if (first == 0 || first > 3 || digits.front() == '0' || (digits.size() - first) % 4 != 0) return false;
  for (std::size_t i = 0; i < digits.size(); ++i) {
    if (i >= first && (i - first) % 4 == 0 ? digits[i] != mark : !is_digit(digits[i])) return false;
  }
  return true;
}

// The decimal mark that the cell can only be read with, or 0.
char evident_mark(std::string_view cell) {
  const std::size_t last = cell.find_last_of(".,");
  if (last == none || !looks_like_number(cell) || cell.find(cell[last]) != last) return 0;
  return is_grouped(cell, cell[last]) ? '\0' : cell[last];
}

void find_decimal_mark(table& found) {
  std::ptrdiff_t points_over_commas = 0;
  for (const table_row& row : found.rows) {
    for (const std::string& cell : row.values) {
      if (const char mark = evident_mark(cell)) points_over_commas += mark == '.' ? 1 : -1;
    }
  }
  if (points_over_commas != 0) found.decimal_mark = points_over_commas > 0 ? '.' : ',';
}

std::optional<double> to_number(std::string cell, char decimal_mark) {
  if (cell.starts_with('+')) cell.erase(0, 1);
  const std::size_t whole_length = std::min(cell.find(decimal_mark), cell.size());
  for (const char mark : {decimal_mark == '.' ? ',' : '.', ' ', '\''}) {
    if (!is_grouped(std::string_view(cell).substr(0, whole_length), mark)) continue;
    std::erase(cell, mark);
    break;
  }
  std::ranges::replace(cell, decimal_mark, '.');
  double value = 0;
  const auto [end, status] = std::from_chars(cell.data(), cell.data() + cell.size(), value);
  const bool is_number = status == std::errc() && end == cell.data() + cell.size() && std::isfinite(value);
  return is_number ? std::optional(value) : std::nullopt;
}

double read_number(const table& source, const table_row& row, std::size_t column, bool is_whole) {
  const std::string& cell = source.text(row, column);
  const auto refuse = [&](const char* cause) {
    source.fail_at(row.line, fmt::format("{} is {}, {}", source.header[column], in_quotes(cell), cause));
  };
  char mark = evident_mark(cell);
  if (mark == 0) mark = source.decimal_mark;
  if (mark == 0 && !is_whole && is_grouped(cell, ',') && cell.find(',') == cell.rfind(',')) {
    if (source.separator != ';')
      refuse("where the comma may mark decimals or thousands: write it with a point");
    mark = ',';
  }
  const std::optional<double> value = to_number(cell, mark == 0 ? '.' : mark);
  if (!value) refuse("which is not a number");
  if (*value < 0) refuse("which is negative");
  return *value;
}

// pandas puts the heading of the rows' names on a line of its own, and a spreadsheet keeps it there.
bool names_the_rows(const table& open, std::string_view line) {
  if (!open.rows.empty() || (open.separator != ' ' && !open.header.front().empty())) return false;
  const cells values = take_record(line, open.separator).value_or(cells());
  return std::ranges::count_if(values, [](const std::string& each) { return !each.empty(); }) == 1;
}

class table_splitter {
 public:
  table_splitter(const std::string& path, const std::function<bool(const table&)>& is_header)
      : path_(path), is_header_(is_header) {}

  std::vector<table> split(std::string_view text) {
    while (!text.empty()) {
      const std::string_view before = text;
      const std::string_view line = text.substr(0, text.find('\n'));
      const bool is_blank = line.find_first_not_of(" \t,;|\"") == none;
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
    for (table& each : tables_) find_decimal_mark(each);
    return std::move(tables_);
  }

 private:
  // A row may begin with a spreadsheet's error, such as #DIV/0!.
  [[nodiscard]] bool is_a_comment(std::string_view line) const {
    if (!line.starts_with('#')) return false;
    return tables_.empty() || line.starts_with("# ") || line.find(tables_.back().separator) == none;
  }

  bool take_header(std::string_view& text) {
    const std::size_t length = std::min(text.find('\n'), text.size());
    for (const char separator : {'\t', ';', ',', '|', ' '}) {
      std::string_view line = text.substr(0, length);
      table found{.path = path_, .header_line = line_, .title = title_, .separator = separator};
      found.header = take_record(line, separator).value_or(cells());
      while (!found.header.empty() && found.header.back().empty()) found.header.pop_back();
      if (found.header.size() < 2 || !is_header_(found)) continue;
      tables_.push_back(std::move(found));
      stray_line_ = 0;
      title_.clear();
      text.remove_prefix(std::min(length + 1, text.size()));
      return true;
    }
    return false;
  }

  // numpy's savetxt writes its header so.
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
    if (!open.rows.empty() && is_footer(values->front())) {
      log_line(
          fmt::format("{}, line {}: skipped the row called {}", path_, line_, in_quotes(values->front())));
      text = rest;
      return true;
    }
    if (stray_line_ != 0) open.fail_at(stray_line_, in_quotes(stray_text_) + " is not a row of the table");
    while (values->size() > open.header.size() && values->back().empty()) values->pop_back();
    // pandas prints no heading over the names of the rows.
    if (open.rows.empty() && open.separator == ' ' && values->size() == open.header.size() + 1) {
      open.header.insert(open.header.begin(), "");
    }
    if (values->size() > open.header.size()) {
      open.fail_at(line_, fmt::format("the row has {} cells, and the header on line {} has {}",
                                      values->size(), open.header_line, open.header.size()));
    }
    open.rows.push_back({line_, std::move(*values)});
    text = rest;
    return true;
  }

  [[nodiscard]] bool is_row(const table& open, const cells& values) const {
    if (open.separator == ' ') {
      return values.size() > 1 && (looks_like_number(values.back()) || is_missing(values.back()));
    }
    if (std::ranges::any_of(values, looks_like_number)) return true;
    // Under the header this would be a row of units, which may not be ours.
    const auto says_missing = [](const std::string& each) { return !each.empty() && is_missing(each); };
    if (open.rows.empty() && std::ranges::none_of(values, says_missing)) return false;
    const auto filled = std::ranges::count_if(values, [](const std::string& each) { return !each.empty(); });
    return filled > 1 && !is_header_({.path = path_, .header_line = line_, .header = values});
  }

  // Text may come before a header or end the file. Between two rows it would hide a damaged row.
  void note_text(std::string_view line) {
    title_ = trimmed(line);
    if (tables_.empty() || stray_line_ != 0) return;
    if (names_the_rows(tables_.back(), line) || line.find_first_not_of("-=|:+ ") == none) return;
    stray_line_ = line_;
    stray_text_ = title_;
  }

  const std::string& path_;
  const std::function<bool(const table&)>& is_header_;
  std::vector<table> tables_;
  std::size_t line_ = 1;
  std::string title_;
  std::size_t stray_line_ = 0;
  std::string stray_text_;
};

}  // namespace

std::string read_text(const std::string& path) {
  const std::optional<std::string> text = decoded(read_whole_file(path));
  if (!text || text->find('\0') != none) fail("{} is not a text file: save it as CSV", path);
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> replacements{
      {{"\r\r\n", "\n"}, {"\r\n", "\n"}, {"\r", "\n"}, {"\ufeff", ""}, {"\u00a0", " "}, {"\u202f", " "}}};
  std::string clean;
  clean.reserve(text->size());
  for (std::string_view rest = *text; !rest.empty();) {
    const bool is_plain = rest.front() != '\r' && static_cast<unsigned char>(rest.front()) < 0x80;
    const auto* found =
        is_plain ? replacements.end() : std::ranges::find_if(replacements, [&](const auto& each) {
          return rest.starts_with(each.first);
        });
    clean += found == replacements.end() ? rest.substr(0, 1) : found->second;
    rest.remove_prefix(found == replacements.end() ? 1 : found->first.size());
  }
  return clean;
}

std::string plain_name(std::string_view name) {
  std::string plain;
  for (const unsigned char each : name) {
    if (std::isalnum(each) != 0) plain += static_cast<char>(std::tolower(each));
  }
  return plain;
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
  return row.values[column];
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

std::vector<table> split_tables(const std::string& path, std::string_view text,
                                const std::function<bool(const table&)>& is_header) {
  return table_splitter(path, is_header).split(text);
}

}  // namespace medusa::eval
