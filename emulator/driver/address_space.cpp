#include "emulator/driver/address_space.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "emulator/driver/device.hpp"

namespace medusa::emulator {
namespace {

// Large allocations have whole granules, and small ones are packed, as on a GPU.
std::uint64_t alignment_for(std::uint64_t size) { return size > granularity / 2 ? granularity : 512; }

std::uint64_t map_nothing(std::uint64_t hint, std::uint64_t size) {
  void* got = mmap(reinterpret_cast<void*>(hint), size, PROT_NONE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(got != MAP_FAILED, "the host has no such range of addresses free", CUDA_ERROR_OUT_OF_MEMORY);
  return reinterpret_cast<std::uint64_t>(got);
}

void unmap(std::uint64_t begin, std::uint64_t end) {
  if (begin < end) munmap(reinterpret_cast<void*>(begin), end - begin);
}

}  // namespace

std::uint64_t reserve_host_addresses(std::uint64_t size, std::uint64_t alignment, std::uint64_t hint) {
  require(size < (1ULL << 56) && alignment < (1ULL << 56), "too large", CUDA_ERROR_OUT_OF_MEMORY);
  if (hint != 0 && hint % alignment == 0) {
    const std::uint64_t got = map_nothing(hint, size);
    if (got == hint) return got;
    unmap(got, got + size);
  }
  // The random shift makes addresses differ between processes even where the host's do not.
  const std::uint64_t shift = random_number() % 4096 * granularity;
  const std::uint64_t padded = size + alignment + 4096 * granularity;
  const std::uint64_t got = map_nothing(0, padded);
  const std::uint64_t begin = round_up(got + shift, alignment);
  unmap(got, begin);
  unmap(begin + size, got + padded);
  return begin;
}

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

std::uint64_t address_space::take_addresses(std::uint64_t size) {
  if (arena_begin_ == 0) {
    const std::uint64_t bytes = round_up((32ULL << 30) + 2 * settings().memory * device_count(), granularity);
    arena_begin_ = reserve_host_addresses(bytes, granularity, 0);
    arena_end_ = arena_begin_ + bytes;
    gaps_.emplace(arena_begin_, arena_end_);
  }
  require(size <= arena_end_ - arena_begin_, "too large", CUDA_ERROR_OUT_OF_MEMORY);
  const std::uint64_t alignment = alignment_for(size);
  for (const auto& gap : gaps_) {
    const auto [gap_begin, gap_end] = gap;  // copies, which outlive the erase
    const std::uint64_t begin = round_up(gap_begin, alignment);
    const std::uint64_t end = begin + round_up(size, alignment);
    if (end > gap_end) continue;
    gaps_.erase(gap_begin);
    if (gap_begin < begin) gaps_.emplace(gap_begin, begin);
    if (end < gap_end) gaps_.emplace(end, gap_end);
    return begin;
  }
  fail(CUDA_ERROR_OUT_OF_MEMORY, "device addresses are used up");
}

void address_space::return_addresses(std::uint64_t begin, std::uint64_t size) {
  std::uint64_t end = begin + round_up(size, alignment_for(size));
  if (const auto after = gaps_.extract(end)) end = after.mapped();
  const auto next = gaps_.lower_bound(begin);
  if (next != gaps_.begin() && std::prev(next)->second == begin) begin = std::prev(next)->first;
  gaps_[begin] = end;
}

mapping& address_space::add(mapping added) {
  if (added.begin == 0) added.begin = take_addresses(added.size);
  added.buffer_id = ++buffers_;
  const std::uint64_t begin = added.begin;
  return mappings.insert_or_assign(begin, std::move(added)).first->second;
}

void address_space::remove(std::uint64_t begin) {
  const auto removed = mappings.extract(begin);
  if (removed && begin >= arena_begin_ && begin < arena_end_) return_addresses(begin, removed.mapped().size);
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
  if (end < begin || (begin < arena_end_ && end > arena_begin_)) return false;
  const auto after = reservations.lower_bound(end);
  if (after != reservations.begin() && std::prev(after)->first + std::prev(after)->second > begin)
    return false;
  const std::uint64_t page = begin - begin % static_cast<std::uint64_t>(getpagesize());
  return msync(reinterpret_cast<void*>(page), end - page, MS_ASYNC) == 0;
}

mapping& allocate_on_host(memory_kind kind, std::uint64_t size, const std::shared_ptr<context>& owner) {
  mapping added{kind, size, physical_memory::on_host(size), owner, owner ? owner->device : 0};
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
