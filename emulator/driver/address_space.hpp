// What each address means. Device addresses are reserved in the host's address space with no access,
// so they never collide with host pointers, and the host faults if it dereferences one.
#pragma once

#include <bitset>
#include <map>

#include "emulator/driver/arena.hpp"
#include "emulator/driver/context.hpp"
#include "emulator/driver/physical_memory.hpp"
#include "emulator/driver/settings.hpp"

namespace medusa::emulator {

enum class memory_kind {
  device,      // cuMemAlloc
  pooled,      // cuMemAllocAsync, or an allocation node
  variable,    // a module's global
  imported,    // cuIpcOpenMemHandle
  mapped,      // cuMemMap
  managed,     // this and the rest have host addresses
  pinned,      // cuMemHostAlloc
  registered,  // cuMemHostRegister
  internal,    // the driver's own, which only questions about pointers see
};

struct memory_handle;

struct mapping {
  [[nodiscard]] std::uint64_t end() const { return begin + size; }
  [[nodiscard]] bool is_host_memory() const { return kind >= memory_kind::pinned; }
  [[nodiscard]] bool has_host_address() const { return kind >= memory_kind::managed; }
  // What the context's kernels may do with it.
  [[nodiscard]] CUmemAccess_flags access_from(const context& user) const;

  memory_kind kind = memory_kind::device;
  std::uint64_t size = 0;
  std::shared_ptr<physical_memory> memory;  // null for multicast, or until an allocation node runs
  std::shared_ptr<context> owner;           // null if it outlives contexts
  CUdevice device = 0;
  std::uint64_t begin = 0;
  std::uint64_t buffer_id = 0;
  unsigned host_flags = 0;
  bool sync_memops = false;
  bool freeable = true;        // not yet handed to a free, which may still be in a stream
  bool kept_by_graph = false;  // the address stays while an allocation node has it
  unsigned opened = 0;         // imported: how many closes it takes
  CUmemoryPool pool = nullptr;
  std::shared_ptr<memory_handle> handle;  // mapped
  std::bitset<max_devices> readers;       // mapped and pooled
  std::bitset<max_devices> writers;
};

class address_space {
 public:
  // Reserves the region in which the driver keeps its own memory, and pinned memory. cuInit calls this.
  void reserve_own_region();
  // Memory that both sides can dereference: managed or pinned.
  [[nodiscard]] std::shared_ptr<physical_memory> make_host_memory(memory_kind kind, std::uint64_t size);

  // Adds a mapping at its `begin`. If that is 0, a device address is chosen.
  mapping& add(mapping added);
  void remove(std::uint64_t begin);
  void release_owned_by(const context& owner);

  [[nodiscard]] mapping* containing(std::uint64_t address);
  // The same, except that the driver's own memory counts too.
  [[nodiscard]] const mapping* known_at(std::uint64_t address);
  [[nodiscard]] mapping* starting_at(std::uint64_t address);
  [[nodiscard]] bool overlaps_mapping(std::uint64_t begin, std::uint64_t size) const;
  [[nodiscard]] std::uint64_t count(std::initializer_list<memory_kind> kinds) const;

  // The program's reservation around an address, as begin and size, or zeros.
  [[nodiscard]] std::pair<std::uint64_t, std::uint64_t> reservation_at(std::uint64_t address) const;
  // Whether the range is ordinary host memory, as far as can be told without touching it.
  [[nodiscard]] bool is_pageable(std::uint64_t begin, std::uint64_t size) const;

  std::map<std::uint64_t, mapping> mappings;
  std::map<std::uint64_t, std::uint64_t> reservations;  // begin to size

 private:
  std::uint64_t take_addresses(memory_kind kind, std::uint64_t size);

  arena device_addresses_;
  arena pool_addresses_;
  arena pinned_addresses_;
  bool has_own_region_ = false;
  mapping own_memory_;
  std::uint64_t buffers_ = 0;
};

[[nodiscard]] inline address_space& addresses() { return immortal<address_space>(); }

// Adds managed or pinned memory.
mapping& allocate_on_host(memory_kind kind, std::uint64_t size, const std::shared_ptr<context>& owner);

// Frees the memory of a pooled allocation, and its address unless a graph keeps that.
void release_pooled(std::uint64_t address);

}  // namespace medusa::emulator
