// The program's allocations in the fixed range. Safe on several threads.
#pragma once

#include <atomic>
#include <bitset>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "runtime/graphs/stream_capture_gate.hpp"
#include "runtime/memory/address_plan.hpp"
#include "runtime/memory/backing.hpp"
#include "runtime/memory/extents.hpp"

namespace medusa {

// The value of `flags` for device memory that cuMemAllocAsync gave during a stream capture. A graph would
// allocate it again at each launch, so it lasts as long as its context, even if the program frees it.
inline constexpr std::uint32_t graph_owned = 1;

struct allocation {
  allocation_record record;  // only a memory_baseline fills in its order and siblings
  std::uint64_t base = 0;    // its address in the plan; an imported buffer may start at an offset from it
  std::uint64_t serial = 0;  // numbers the process's allocations from 1, as they are made
  std::uint32_t device = 0;  // whose context owns it
  std::thread::id thread;
  bool repeats = true;  // its address will be the same in a restore
  bool sync_memops = false;
  std::bitset<64> copiers;  // the ordinals to which `allow_copies` has given access

  [[nodiscard]] range addresses() const { return {record.address, record.key.group.size}; }
  [[nodiscard]] memory_kind kind() const { return record.key.group.kind; }
  [[nodiscard]] std::uint32_t stage_id() const { return record.key.group.stage_id; }
  [[nodiscard]] bool is_graph_owned() const {
    return kind() == memory_kind::device && record.flags == graph_owned;
  }
};

// `buffer "kv" (2.0 MiB at 0x2f0000000000)`, or `the pinned buffer of 2.0 MiB at ...`.
[[nodiscard]] std::string describe(const allocation_record& record);

// How the live allocations have changed between two moments.
struct allocation_changes {
  std::vector<std::uint64_t> removed;  // the addresses of allocations that were live at the first moment
  std::vector<allocation> added;
  std::uint64_t newest_serial = 0;  // at the second moment
};

// A block of another process's memory, and where in it the allocation starts.
struct shared_block {
  descriptor memory;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;  // of the allocation
};

struct allocation_request {
  memory_kind kind = memory_kind::device;
  std::uint32_t stage_id = 0;
  std::uint32_t device = 0;
  std::uint64_t size = 0;
  std::uint64_t alignment = 0;
  std::uint32_t flags = 0;
  const shared_block* imported = nullptr;
  std::uint32_t peer_rank = 0;
  std::uint64_t peer_address = 0;
  bool repeats = true;  // false for an import that goes wherever the driver puts it
};

// An allocation's placement is still occupied by memory that was freed in stream order.
class placement_in_use : public error {
 public:
  explicit placement_in_use(std::uint64_t occupied)
      : error(fmt::format("a stream is still using the freed buffer at {:#x}", occupied)),
        address(occupied) {}
  std::uint64_t address;
};

class memory_manager {
 public:
  memory_manager(device_table& devices, stream_capture_gate& captures)
      : devices_(devices), captures_(captures), blocks_(devices) {}

  // Reserves the range, and serves allocations from it until `stop`. What it has served stays valid.
  void start(range addresses, const std::vector<placement>& placements);
  void stop() { serving_ = false; }
  [[nodiscard]] bool is_serving() const { return serving_; }
  [[nodiscard]] range addresses() const { return extents_.fixed_range(); }
  [[nodiscard]] const extent_table& extents() const { return extents_; }

  // Throws if the memory cannot be had. Only imports can be made when it is not serving.
  [[nodiscard]] std::uint64_t allocate(const allocation_request& request);
  // Makes the allocation that a skipped stage would have made.
  void recreate(const allocation_record& record, std::uint32_t device,
                const shared_block* imported = nullptr);
  // Waits for the GPU as cuMemFree does, and frees. While a stream capture forbids waiting, the memory stays
  // mapped until `free_deferred`.
  void free(std::uint64_t address);
  // Frees without waiting. No work on the GPU may be using the memory.
  void discard(std::uint64_t address);
  void free_deferred();
  // Frees in two steps, for a free in stream order. After the first the allocation is no longer live, and
  // its key is free for the next, as after `free`. Its memory and addresses stay until the second.
  void retire(std::uint64_t address);
  void release_retired(std::uint64_t address);
  [[nodiscard]] bool is_retired(std::uint64_t address) const;
  void forget_context(std::uint32_t device);

  // The allocation that holds this address.
  [[nodiscard]] std::optional<allocation> find(std::uint64_t address) const;
  // The first allocation that starts above this address.
  [[nodiscard]] std::optional<allocation> next_after(std::uint64_t address) const;
  // Whether this very allocation is live, and not just another at its address.
  [[nodiscard]] bool is_live(const allocation& one) const;
  // All live allocations, and those that are exported. Both are sorted by address.
  [[nodiscard]] std::vector<allocation> all() const;
  [[nodiscard]] std::vector<allocation> exported() const;
  // The live allocations with a higher serial, oldest first.
  [[nodiscard]] std::vector<allocation> newer_than(std::uint64_t serial) const;
  // Returns the changes since the previous call. Only the process's memory_baseline calls it.
  [[nodiscard]] allocation_changes take_changes();
  // Gives each live allocation its address for good, and returns the placements that are new.
  [[nodiscard]] std::vector<placement> place_live();
  void forget_placements();
  // Call it when the rank becomes known. A restore has no plan to follow before that, so the addresses of the
  // allocations that are live now will not repeat.
  void disown_live();

  void mark_scratch(range addresses);
  void unmark_scratch(range addresses);
  [[nodiscard]] std::vector<range> not_scratch(range addresses) const;
  // Returns what has become scratch since the previous call, in allocations whose addresses repeat.
  [[nodiscard]] std::vector<range> take_new_scratch();
  void mark_exported(std::uint64_t address);
  void set_sync_memops(std::uint64_t address, bool on);
  // Throws unless an exported allocation starts there. A `serial` of 0 matches any.
  [[nodiscard]] shared_block share(std::uint64_t address, std::uint64_t serial);
  void set_peer_access(CUdevice reader, std::uint32_t owner, bool allowed);
  // Gives a GPU access to the memory of the allocation that holds this address.
  void allow_copies(std::uint64_t address, CUdevice copier);

  // Device memory in bytes, with what the program has mapped itself.
  void count_mapped(std::int64_t bytes);
  [[nodiscard]] std::uint64_t held() const;
  [[nodiscard]] std::uint64_t take_peak();  // since the last call

 private:
  struct slot_set {
    std::set<std::uint32_t> vacant;
    std::uint32_t end = 0;
  };

  [[nodiscard]] range block_of(const allocation& one) const;
  [[nodiscard]] std::uint32_t take_slot(const size_class& group, std::optional<std::uint32_t> wanted);
  void vacate(const allocation_key& key);
  void back(const allocation& fresh, const shared_block* imported);
  std::uint64_t add(allocation fresh, std::optional<std::uint32_t> slot, std::uint64_t alignment,
                    const shared_block* imported);
  std::optional<allocation> remove(std::uint64_t address);
  void release(const allocation& removed, bool context_is_alive);
  [[nodiscard]] bool wait_until_unused(const allocation& one);

  device_table& devices_;
  stream_capture_gate& captures_;
  std::atomic<bool> serving_ = false;
  extent_table extents_;

  // This lock is held while the driver maps, pins and unmaps, which may wait for the GPU.
  mutable std::mutex backing_mutex_;
  std::optional<address_plan> plan_;
  block_table blocks_;
  std::map<size_class, slot_set> slots_;
  // Freed allocations that the GPU may still use, by serial. They keep their slots and addresses.
  std::map<std::uint64_t, allocation> deferred_;
  std::map<std::uint64_t, allocation> retired_;  // by address
  std::uint64_t serials_placed_ = 0;             // the newest serial at the last call of place_live
  std::uint64_t mapped_ = 0;
  std::uint64_t peak_ = 0;

  // This one is taken second, and never held across a driver call. Questions about pointers take only this,
  // because the GPU's work may be waiting for the thread that asks, as it does for NCCL's proxy thread.
  mutable std::mutex mutex_;
  std::map<std::uint64_t, allocation> live_;  // by address
  std::map<std::uint64_t, const allocation*> by_serial_;
  std::set<std::uint64_t> exported_;  // addresses
  range_set scratch_;
  range_set new_scratch_;
  std::vector<std::uint64_t> removed_;  // for take_changes
  std::uint64_t serials_ = 0;
  std::uint64_t serials_taken_ = 0;  // the newest serial at the last call of take_changes
};

}  // namespace medusa
