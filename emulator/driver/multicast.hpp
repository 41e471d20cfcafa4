// What the rest of the driver needs to know about multicast objects.
#pragma once

#include <vector>

#include "emulator/driver/virtual_memory.hpp"

namespace medusa::emulator {

// Waits until all of a multicast object's devices have been added, which other processes may do.
void wait_for_team(const memory_handle& multicast);

struct bound_byte {
  std::shared_ptr<physical_memory> memory;
  std::uint64_t offset = 0;
};

// Returns the byte that each device has bound at this offset of a multicast object, in the order of the
// machine's devices. It returns nothing if a device has bound none, or if `user` is not in the team.
[[nodiscard]] std::vector<bound_byte> bound_at(memory_handle& multicast, std::uint64_t offset, CUdevice user);

}  // namespace medusa::emulator
