// The physical memory behind addresses in the fixed range. The memory manager serialises the calls.
#pragma once

#include <map>
#include <set>

#include "runtime/driver/devices.hpp"
#include "support/file.hpp"

namespace medusa {

// The fixed range cannot be reserved: something else has mapped part of it, or it exceeds a limit.
class range_taken : public error {
 public:
  using error::error;
};

// Reserves the fixed range: its device part from the driver, and its host part from the kernel. Throws
// `range_taken` if it cannot.
void reserve_range(range addresses);
void release_range(range addresses);

// Makes pages of the host part usable, and registers them in the current context as pinned memory.
void pin_pages(range pages);
void unpin_pages(range pages, bool still_registered);

// Device memory is created and mapped in blocks of whole granules. Small allocations share a block, which
// lasts as long as any of them does.
class block_table {
 public:
  explicit block_table(device_table& devices) : devices_(devices) {}

  // Creates the block, or imports it from a descriptor, unless it is there already.
  void use(range block, std::uint32_t device, const descriptor* imported = nullptr);
  void drop(std::uint64_t address);
  [[nodiscard]] descriptor share(std::uint64_t address) const;

  // Gives GPU `reader` access to all present and future blocks of device `owner`, or takes it away, as
  // cuCtxEnablePeerAccess and cuCtxDisablePeerAccess do for cuMemAlloc's memory.
  void set_peer_access(CUdevice reader, std::uint32_t owner, bool allowed);
  [[nodiscard]] std::set<CUdevice> readers_of(std::uint32_t owner) const;
  void forget_peers(std::uint32_t device);
  // Gives a GPU access to one block for good, so that it can copy to and from it. Returns whether it could.
  [[nodiscard]] bool allow_copies(std::uint64_t address, CUdevice copier);

  [[nodiscard]] std::uint64_t held() const { return held_; }

 private:
  struct block {
    std::uint64_t size = 0;
    CUmemGenericAllocationHandle handle = 0;
    std::uint32_t device = 0;
    std::uint32_t users = 0;
    bool imported = false;
    std::set<CUdevice> copiers;
  };

  device_table& devices_;
  std::map<std::uint64_t, block> blocks_;
  std::map<std::uint32_t, std::set<CUdevice>> readers_;
  std::uint64_t held_ = 0;
};

}  // namespace medusa
