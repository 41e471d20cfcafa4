// Finds the PTX in what programs load.
#pragma once

#include <string>
#include <vector>

namespace medusa::emulator {

// The PTX that this device would compile from a fatbin wrapper, a fatbin or PTX text, or else the
// PTX that stands in for the machine code that it would run.
[[nodiscard]] std::string extract_ptx(const void* image);

// The same from bytes whose size is known.
[[nodiscard]] std::string extract_ptx(const std::string& image);
[[nodiscard]] std::string read_image_file(const char* path);

// The first CUDA version of the series that has the text's PTX version: 13000 for PTX 9.x.
[[nodiscard]] int toolkit_series(const std::string& ptx);

// One module that has the definitions of all.
[[nodiscard]] std::string link_ptx(const std::vector<std::string>& inputs);
[[nodiscard]] std::string make_fatbin(const std::string& ptx, unsigned architecture);

}  // namespace medusa::emulator
