// The memory behind addresses in the fixed range. Its owner serialises the calls.
#pragma once

#include <map>
#include <set>

#include "runtime/driver/devices.hpp"
#include "support/file.hpp"

namespace medusa {

// Another mapping holds part of the fixed range.
class range_taken : public error {
 public:
  using error::error;
};

// Claims the fixed range from the driver and from the kernel. Both throw range_taken.
void reserve_range(range addresses);
void release_range(range addresses);

// Pinned memory is registered in the current context.
void pin_pages(range pages);
void unpin_pages(range pages, bool still_registered);

// Device memory comes in blocks of whole granules. A block lasts as long as it has users.
class block_table {
 public:
  explicit block_table(device_table& devices) : devices_(devices) {}

  // Creates the block, or imports it from a descriptor, unless it is there already.
  void use(range block, std::uint32_t device, const descriptor* imported = nullptr);
  void drop(std::uint64_t address);
  [[nodiscard]] descriptor share(std::uint64_t address) const;

  // What cuCtxEnablePeerAccess does for cuMemAlloc's memory, now and for later blocks.
  void set_peer_access(CUdevice reader, std::uint32_t owner, bool allowed);
  [[nodiscard]] std::set<CUdevice> readers_of(std::uint32_t owner) const;
  void forget_peers(std::uint32_t device);

  [[nodiscard]] std::uint64_t held() const { return held_; }

 private:
  struct block {
    std::uint64_t size = 0;
    CUmemGenericAllocationHandle handle = 0;
    std::uint32_t device = 0;
    std::uint32_t users = 0;
    bool imported = false;
  };

  device_table& devices_;
  std::map<std::uint64_t, block> blocks_;
  std::map<std::uint32_t, std::set<CUdevice>> readers_;
  std::uint64_t held_ = 0;
};

}  // namespace medusa
