#include "evaluation/output.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>

#include "support/error.hpp"
#include "support/file.hpp"
#include "support/scope_exit.hpp"
#include "support/text.hpp"

namespace medusa::eval {

std::string number_text(std::optional<double> number) {
  return number && std::isfinite(*number) ? fmt::format("{:.12g}", *number) : "";
}

std::string fixed_text(std::optional<double> number, int decimals) {
  return number && std::isfinite(*number) ? fmt::format("{:.{}f}", *number, decimals) : "-";
}

bool looks_like_formula(std::string_view cell) {
  const std::size_t first = cell.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos ||
      std::string_view("=+-@").find(cell[first]) == std::string_view::npos) {
    return false;
  }
  double number = 0;
  return std::from_chars(cell.begin(), cell.end(), number).ptr != cell.end() || !std::isfinite(number);
}

std::string csv_line(const cells& row) {
  std::string line;
  for (const std::string& cell : row) {
    if (&cell != row.data()) line += ',';
    const bool needs_quotes = cell.find_first_of(",;\"\t\r\n") != std::string::npos || cell.starts_with('#');
    if (needs_quotes) line += '"';
    if (looks_like_formula(cell)) line += '\'';
    for (const char each : cell) line.append(each == '"' ? 2 : 1, each);
    if (needs_quotes) line += '"';
  }
  return line + '\n';
}

std::string aligned_text(const std::vector<cells>& rows) {
  std::vector<std::size_t> widths;
  for (const cells& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], printable(row[i]).size());
  }
  std::string text;
  for (const cells& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i)
      line += fmt::format("{:<{}}  ", printable(row[i]), widths[i]);
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

void make_folder(const std::string& path) {
  std::error_code problem;
  std::filesystem::create_directories(path, problem);
  if (problem) fail("cannot make the folder {}: {}", in_quotes(path), problem.message());
}

void save_file(const std::string& path, std::string_view contents) {
  const std::string folder = std::filesystem::path(path).parent_path();
  if (!folder.empty()) make_folder(folder);
  const std::string unfinished = fmt::format("{}.{}.part", path, getpid());
  const scope_exit remove([&] { unlink(unfinished.c_str()); });
  file(unfinished, O_WRONLY | O_CREAT | O_TRUNC).write(contents);
  if (rename(unfinished.c_str(), path.c_str()) != 0) fail_with_errno("cannot write " + path);
}

}  // namespace medusa::eval
