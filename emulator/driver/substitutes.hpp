// MEDUSA_EMULATOR_PTX_DIRECTORY: PTX that stands in for kernels which ship only as machine code.
#pragma once

#include <optional>
#include <string>

#include "emulator/driver/cubin.hpp"

namespace medusa::emulator {

// A text with every kernel of `code`, or nothing without the setting. A kernel that no file has
// gets a body that fails its launch.
[[nodiscard]] std::optional<std::string> substitute_ptx(const cubin& code);

}  // namespace medusa::emulator
