#pragma once

#include <gmock/gmock.h>

#include <cstdlib>

#include "evaluation/input/readers.hpp"
#include "tests/support/process.hpp"

namespace medusa::eval {

using ::testing::HasSubstr;
using testing::operator+;  // NOLINT(misc-unused-using-decls)

inline testing::command medusa_eval(const testing::command& arguments) {
  return testing::command{testing::built("bin/medusa"), "eval"} + arguments;
}

// The values in one column of a file that has one table.
inline cells column_of(const std::string& path, std::string_view name) {
  const table found =
      split_tables(path, read_text(path), [](const table& each) { return each.header_line == 1; }).at(0);
  cells values;
  for (const table_row& row : found.rows) values.push_back(found.text(row, found.column({name})));
  return values;
}

// The folder with the paper's published/ and traces/, and measurements/. Empty if there is none.
inline std::string reference_folder() {
  const char* folder = std::getenv("MEDUSA_REFERENCE_DATA");
  return folder == nullptr ? "" : folder;
}

inline constexpr const char* no_reference =
    "MEDUSA_REFERENCE_DATA does not name the folder of reference data";

}  // namespace medusa::eval
