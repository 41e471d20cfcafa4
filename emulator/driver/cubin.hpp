// What can be learnt from machine code without running it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace medusa::emulator {

struct cubin {
  unsigned architecture = 0;  // 80 for sm_80
  std::vector<std::string> kernels;
  std::string ptx;  // its source, if it was built with line information and that has every kernel
};

// Reads no more of `image` than its headers name, so the size may be an upper bound.
[[nodiscard]] cubin read_cubin(std::string_view image);

// The names of the kernels that a PTX text declares.
[[nodiscard]] std::vector<std::string_view> kernels_in(std::string_view ptx);

}  // namespace medusa::emulator
