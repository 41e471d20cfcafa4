// Whether Medusa can work on this machine.
#pragma once

#include <functional>
#include <string>

namespace medusa {

struct finding {
  std::string subject;  // "driver", "GPU 0", "virtual memory", "pinned memory", "address range"
  bool good = false;
  std::string detail;  // if it is not good, with what to do
};

// Loads libcuda.so.1 and tries what Medusa needs of it. It stops where the rest cannot be tried.
// Each finding is reported at once, so a crash or a hang in the driver loses none of the earlier ones.
void diagnose(const std::function<void(const finding&)>& report);

}  // namespace medusa
