// The handles of physical allocations and of multicast objects.
#pragma once

#include "emulator/driver/objects.hpp"
#include "emulator/driver/physical_memory.hpp"

namespace medusa::emulator {

// Mappings keep this after the last release, so that the handle can be retained again.
struct memory_handle : object_of<object_kind::memory_handle, CUmemGenericAllocationHandle> {
  [[nodiscard]] bool is_multicast() const { return memory->about().multicast_size != 0; }

  std::shared_ptr<physical_memory> memory;
  CUdevice device = 0;
  unsigned references = 1;
};

[[nodiscard]] std::shared_ptr<memory_handle> find_handle(CUmemGenericAllocationHandle handle);
[[nodiscard]] CUmemGenericAllocationHandle make_handle(std::shared_ptr<physical_memory> memory,
                                                       CUdevice device);

// Waits until all of a multicast object's devices have been added, which other processes may do.
void wait_for_team(const memory_handle& multicast);

}  // namespace medusa::emulator
