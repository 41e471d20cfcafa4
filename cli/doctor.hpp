// The lines that `medusa doctor` prints.
#pragma once

#include <optional>
#include <string>

#include "runtime/diagnosis.hpp"

namespace medusa::cli {

// Returns nothing for any other line.
[[nodiscard]] std::optional<finding> parse_doctor_line(const std::string& line);

}  // namespace medusa::cli
