#include "emulator/driver/address_space.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "emulator/driver/device.hpp"
#include "emulator/driver/quirks.hpp"

namespace medusa::emulator {
namespace {

// Large allocations have whole granules, and small ones are packed, as on a GPU.
std::uint64_t alignment_for(std::uint64_t size) { return size > granularity / 2 ? granularity : 512; }

// Where NVIDIA's drivers put things, as memory maps and logs in public bug reports show.
constexpr std::uint64_t own_region_begin = 0x200000000;
constexpr std::uint64_t first_pinned_address = 0x204a00000;
constexpr std::uint64_t own_region_end = 0x300200000;
constexpr std::uint64_t first_pool_address = 0x302000000;
constexpr std::uint64_t low_pools_end = 0xa20000000;

constexpr std::uint64_t page_size = 4096;

// Pages of an arena, which go back to it with the last user of their memory.
struct arena_pages {
  arena_pages(arena& source, std::uint64_t begin, std::uint64_t size)
      : source(source), begin(begin), size(size) {}
  arena_pages(const arena_pages&) = delete;
  arena_pages& operator=(const arena_pages&) = delete;
  ~arena_pages() {
    [[maybe_unused]] const void* const emptied =
        mmap(reinterpret_cast<void*>(begin), size, PROT_NONE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    source.give_back(begin, size, page_size);
  }

  arena& source;
  std::uint64_t begin;
  std::uint64_t size;
  std::shared_ptr<physical_memory> memory;
};

}  // namespace

CUmemAccess_flags mapping::access_from(const context& user) const {
  bool readable = true;
  bool writable = true;
  if (kind == memory_kind::mapped || kind == memory_kind::pooled) {
    readable = readers[user.device];
    writable = writers[user.device];
  } else if (kind == memory_kind::registered) {
    writable = (host_flags & CU_MEMHOSTREGISTER_READ_ONLY) == 0;
  } else if (!has_host_address()) {
    readable = owner.get() == &user || std::count(user.peers.begin(), user.peers.end(), owner->serial) != 0;
  }
  if (!readable) return CU_MEM_ACCESS_FLAGS_PROT_NONE;
  return writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
}

void address_space::reserve_own_region() {
  has_own_region_ = reserve_host_addresses_at(own_region_begin, own_region_end - own_region_begin);
  if (!has_own_region_) return;
  if (has(quirk::low_pinned_memory)) pinned_addresses_.open(first_pinned_address, own_region_end);
  if (!has(quirk::known_driver_region)) return;
  own_memory_ = {.kind = memory_kind::internal,
                 .size = first_pinned_address - own_region_begin,
                 .begin = own_region_begin,
                 .buffer_id = ++buffers_};
}

std::shared_ptr<physical_memory> address_space::make_host_memory(memory_kind kind, std::uint64_t size) {
  const bool is_pinned = kind == memory_kind::pinned;
  const std::uint64_t low = is_pinned ? pinned_addresses_.take(size, page_size) : 0;
  if (low == 0) return physical_memory::on_host(size, is_pinned);
  const auto pages = std::make_shared<arena_pages>(pinned_addresses_, low, size);
  pages->memory = physical_memory::on_host(size, true, reinterpret_cast<void*>(low));
  return {pages, pages->memory.get()};
}

// What finds no room at the low addresses goes where all other device memory does.
std::uint64_t address_space::take_addresses(memory_kind kind, std::uint64_t size) {
  if (kind == memory_kind::pooled && has(quirk::low_pools)) {
    if (!pool_addresses_.is_open() &&
        reserve_host_addresses_at(first_pool_address, low_pools_end - first_pool_address))
      pool_addresses_.open(first_pool_address, low_pools_end);
    if (const std::uint64_t low = pool_addresses_.take(size, alignment_for(size))) return low;
  }
  if (!device_addresses_.is_open()) {
    const std::uint64_t bytes = round_up((32ULL << 30) + 2 * settings().memory * device_count(), granularity);
    const std::uint64_t begin = reserve_host_addresses(bytes, granularity, 0);
    device_addresses_.open(begin, begin + bytes);
  }
  const std::uint64_t taken = device_addresses_.take(size, alignment_for(size));
  require(taken != 0, "device addresses are used up", CUDA_ERROR_OUT_OF_MEMORY);
  return taken;
}

mapping& address_space::add(mapping added) {
  if (added.begin == 0) added.begin = take_addresses(added.kind, added.size);
  added.buffer_id = ++buffers_;
  const std::uint64_t begin = added.begin;
  return mappings.insert_or_assign(begin, std::move(added)).first->second;
}

void address_space::remove(std::uint64_t begin) {
  const auto removed = mappings.extract(begin);
  if (!removed) return;
  const std::uint64_t size = removed.mapped().size;
  for (arena* source : {&device_addresses_, &pool_addresses_}) {
    if (source->overlaps(begin, size)) source->give_back(begin, size, alignment_for(size));
  }
}

void address_space::release_owned_by(const context& owner) {
  for (auto next = mappings.begin(); next != mappings.end();) {
    const mapping& candidate = (next++)->second;
    if (candidate.owner.get() == &owner) remove(candidate.begin);
  }
}

mapping* address_space::containing(std::uint64_t address) {
  const auto after = mappings.upper_bound(address);
  if (after == mappings.begin()) return nullptr;
  mapping& before = std::prev(after)->second;
  return address < before.end() ? &before : nullptr;
}

const mapping* address_space::known_at(std::uint64_t address) {
  return address - own_memory_.begin < own_memory_.size ? &own_memory_ : containing(address);
}

mapping* address_space::starting_at(std::uint64_t address) {
  const auto found = mappings.find(address);
  return found == mappings.end() ? nullptr : &found->second;
}

bool address_space::overlaps_mapping(std::uint64_t begin, std::uint64_t size) const {
  const auto after = mappings.lower_bound(begin + size);
  return after != mappings.begin() && std::prev(after)->second.end() > begin;
}

std::uint64_t address_space::count(std::initializer_list<memory_kind> kinds) const {
  std::uint64_t total = 0;
  for (const auto& [begin, one] : mappings) {
    if (one.memory) total += std::count(kinds.begin(), kinds.end(), one.kind);
  }
  return total;
}

std::pair<std::uint64_t, std::uint64_t> address_space::reservation_at(std::uint64_t address) const {
  const auto after = reservations.upper_bound(address);
  if (after == reservations.begin()) return {};
  const auto [begin, size] = *std::prev(after);
  return address - begin < size ? std::pair(begin, size) : std::pair<std::uint64_t, std::uint64_t>();
}

bool address_space::is_pageable(std::uint64_t begin, std::uint64_t size) const {
  const std::uint64_t end = begin + size;
  if (end < begin || device_addresses_.overlaps(begin, size) || pool_addresses_.overlaps(begin, size))
    return false;
  // Of the driver's own region, the host can use only the pinned memory.
  if (has_own_region_ && begin < own_region_end && end > own_region_begin &&
      !(overlaps_mapping(begin, 1) && overlaps_mapping(end - 1, 1)))
    return false;
  const auto after = reservations.lower_bound(end);
  if (after != reservations.begin() && std::prev(after)->first + std::prev(after)->second > begin)
    return false;
  const std::uint64_t page = begin - begin % static_cast<std::uint64_t>(getpagesize());
  return msync(reinterpret_cast<void*>(page), end - page, MS_ASYNC) == 0;
}

mapping& allocate_on_host(memory_kind kind, std::uint64_t size, const std::shared_ptr<context>& owner) {
  mapping added{kind, size, addresses().make_host_memory(kind, size), owner, owner ? owner->device : 0};
  added.begin = reinterpret_cast<std::uint64_t>(added.memory->bytes());
  return addresses().add(std::move(added));
}

void release_pooled(std::uint64_t address) {
  mapping* allocation = addresses().starting_at(address);
  if (allocation == nullptr || allocation->kind != memory_kind::pooled) return;
  allocation->memory.reset();
  if (!allocation->kept_by_graph) addresses().remove(address);
}

}  // namespace medusa::emulator
