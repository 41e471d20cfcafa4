// The handles of physical allocations and of multicast objects.
#pragma once

#include <map>

#include "emulator/driver/objects.hpp"
#include "emulator/driver/physical_memory.hpp"

namespace medusa::emulator {

// Mappings keep this after the last release, so that the handle can be retained again.
struct memory_handle : object_of<object_kind::memory_handle, CUmemGenericAllocationHandle> {
  [[nodiscard]] bool is_multicast() const { return memory->about().multicast_size != 0; }

  std::shared_ptr<physical_memory> memory;
  CUdevice device = 0;
  unsigned references = 1;
  // For a multicast object, the memory that this process has bound to it or has reached through it, by token.
  std::map<std::uint64_t, std::shared_ptr<physical_memory>> bound;
};

[[nodiscard]] std::shared_ptr<memory_handle> find_handle(CUmemGenericAllocationHandle handle);
[[nodiscard]] CUmemGenericAllocationHandle make_handle(std::shared_ptr<physical_memory> memory,
                                                       CUdevice device);

}  // namespace medusa::emulator
