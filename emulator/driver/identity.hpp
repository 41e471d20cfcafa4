// What tells the machine's devices apart. The driver and the NVML stand-in share it.
#pragma once

#include <cuda.h>

#include <cstring>
#include <string>

namespace medusa::emulator {

[[nodiscard]] inline CUuuid uuid_of(int index) {
  CUuuid uuid{};
  std::memcpy(uuid.bytes, "?medusa-emulated", sizeof uuid.bytes);
  uuid.bytes[0] = static_cast<char>(0xe0 + index);
  return uuid;
}

[[nodiscard]] inline std::string uuid_text(int index) {
  std::string text = "GPU";
  const CUuuid uuid = uuid_of(index);
  for (int at = 0; at < 16; ++at) {
    if (at == 0 || at == 4 || at == 6 || at == 8 || at == 10) text += '-';
    for (const int shift : {4, 0}) text += "0123456789abcdef"[uuid.bytes[at] >> shift & 15];
  }
  return text;
}

[[nodiscard]] constexpr int pci_bus_of(int index) { return 0x10 + index; }

}  // namespace medusa::emulator
