// The lines that `medusa doctor` prints, and the driver that it examines.
#pragma once

#include <optional>
#include <string>

#include "runtime/diagnosis.hpp"

namespace medusa::cli {

// Loads the emulator by its path. This process then gets it when it asks the loader for libcuda.so.1.
void load_emulator();

// Returns nothing for any other line.
[[nodiscard]] std::optional<medusa::finding> parse_doctor_line(const std::string& line);

}  // namespace medusa::cli
