// The MEDUSA_EMULATOR_* variables, read at the first call.
#pragma once

#include <cstdint>
#include <string>

namespace medusa::emulator {

constexpr int max_devices = 16;

struct machine_settings {
  int devices = 1;
  std::string name = "Medusa emulated GPU";
  std::uint64_t memory = std::uint64_t{2} << 30;
  int architecture = 90;  // compute capability times ten
  int driver_version = 13000;
  bool virtual_memory = true;
  bool nvlink = false;  // what NVML says of each pair of devices
  std::uint64_t fail_call = 0;
  int call_log = -1;
  bool debug = false;
  std::string problem;  // what is wrong with a variable, which makes cuInit fail
};

[[nodiscard]] const machine_settings& settings();

[[nodiscard]] std::uint64_t random_number();

}  // namespace medusa::emulator
