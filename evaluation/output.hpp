// Tables as CSV and for a terminal, and the files that they go to.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace medusa::eval {

using cells = std::vector<std::string>;

// Empty for a missing or infinite number.
[[nodiscard]] std::string number_text(std::optional<double> number);
// "-" for a missing or infinite number.
[[nodiscard]] std::string fixed_text(std::optional<double> number, int decimals);

// Whether a spreadsheet would run the cell. csv_line puts an apostrophe before such a cell.
[[nodiscard]] bool looks_like_formula(std::string_view cell);
[[nodiscard]] std::string csv_line(const cells& row);
// Columns padded to one width. The first row is the header.
[[nodiscard]] std::string aligned_text(const std::vector<cells>& rows);

// Makes the folder if need be. The file is replaced whole or not at all.
void save_file(const std::string& path, std::string_view contents);
void make_folder(const std::string& path);

}  // namespace medusa::eval
