#include "emulator/driver/arena.hpp"

#include <sys/mman.h>

#include "emulator/driver/errors.hpp"
#include "emulator/driver/physical_memory.hpp"
#include "emulator/driver/settings.hpp"

namespace medusa::emulator {
namespace {

void* map_nothing(std::uint64_t hint, std::uint64_t size) {
  return mmap(reinterpret_cast<void*>(hint), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
              0);
}

void unmap(std::uint64_t begin, std::uint64_t end) {
  if (begin < end) munmap(reinterpret_cast<void*>(begin), end - begin);
}

}  // namespace

bool reserve_host_addresses_at(std::uint64_t begin, std::uint64_t size) {
  void* const got = map_nothing(begin, size);
  if (reinterpret_cast<std::uint64_t>(got) == begin) return true;
  if (got != MAP_FAILED) munmap(got, size);
  return false;
}

std::uint64_t reserve_host_addresses(std::uint64_t size, std::uint64_t alignment, std::uint64_t hint) {
  require(size < (1ULL << 56) && alignment < (1ULL << 56), "too large", CUDA_ERROR_OUT_OF_MEMORY);
  if (hint != 0 && hint % alignment == 0 && reserve_host_addresses_at(hint, size)) return hint;
  // The random shift makes addresses differ between processes even where the host's do not.
  const std::uint64_t shift = random_number() % 4096 * granularity;
  const std::uint64_t padded = size + alignment + 4096 * granularity;
  void* const mapped = map_nothing(0, padded);
  require(mapped != MAP_FAILED, "the host has no such range of addresses free", CUDA_ERROR_OUT_OF_MEMORY);
  const auto got = reinterpret_cast<std::uint64_t>(mapped);
  const std::uint64_t begin = round_up(got + shift, alignment);
  unmap(got, begin);
  unmap(begin + size, got + padded);
  return begin;
}

void arena::open(std::uint64_t begin, std::uint64_t end) {
  const std::lock_guard lock(mutex_);
  begin_ = begin;
  end_ = end;
  gaps_.emplace(begin, end);
}

std::uint64_t arena::take(std::uint64_t size, std::uint64_t alignment) {
  const std::lock_guard lock(mutex_);
  if (size > end_ - begin_) return 0;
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
  return 0;
}

void arena::give_back(std::uint64_t begin, std::uint64_t size, std::uint64_t alignment) {
  const std::lock_guard lock(mutex_);
  std::uint64_t end = begin + round_up(size, alignment);
  if (const auto after = gaps_.extract(end)) end = after.mapped();
  const auto next = gaps_.lower_bound(begin);
  if (next != gaps_.begin() && std::prev(next)->second == begin) begin = std::prev(next)->first;
  gaps_[begin] = end;
}

}  // namespace medusa::emulator
