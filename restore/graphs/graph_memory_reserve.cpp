#include "restore/graphs/graph_memory_reserve.hpp"

#include <algorithm>

namespace medusa {
namespace {

// More blocks follow the need more closely, and each costs a driver call while the program waits.
constexpr std::uint64_t blocks_per_stage = 8;

}  // namespace

void graph_memory_reserve::add(CUcontext context, std::uint32_t device, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  account& own = accounts_[context];
  own.needed += bytes;
  if (own.held >= own.needed) return;

  const gpu& hardware = devices_.at(device);
  if (!hardware.has_virtual_memory) return;
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = hardware.allocation.location};
  const std::uint64_t block_bytes = 1 + (own.needed - own.held) / blocks_per_stage;
  try {
    const relaxed_capture_scope scope;
    while (own.held < own.needed) {
      block added{.bytes = round_up(std::min(block_bytes, own.needed - own.held), hardware.granule)};
      MEDUSA_CUDA(cuMemCreate, &added.handle, added.bytes, &properties, 0);
      own.blocks.push_back(added);
      own.held += added.bytes;
    }
  } catch (const driver_error&) {  // NOLINT(bugprone-empty-catch): the next stage tries again
  }
}

void graph_memory_reserve::free_last_block(account& own) {
  const block last = own.blocks.back();
  own.blocks.pop_back();
  own.held -= last.bytes;
  const relaxed_capture_scope scope(std::nothrow);
  MEDUSA_CLEAN(cuMemRelease, last.handle);
}

void graph_memory_reserve::remove(CUcontext context, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  account& own = accounts_[context];
  own.needed -= bytes;
  while (!own.blocks.empty() && own.held - own.blocks.back().bytes >= own.needed) free_last_block(own);
}

bool graph_memory_reserve::free_one_block(CUcontext context) {
  const std::lock_guard lock(mutex_);
  account& own = accounts_[context];
  if (own.blocks.empty()) return false;
  free_last_block(own);
  return true;
}

std::uint64_t graph_memory_reserve::shortfall(CUcontext context, std::uint64_t more) const {
  const std::lock_guard lock(mutex_);
  const auto found = accounts_.find(context);
  if (found == accounts_.end()) return more;
  const std::uint64_t needed = found->second.needed + more;
  return needed - std::min(needed, found->second.held);
}

std::uint64_t graph_memory_reserve::free_once_built(CUcontext context,
                                                    const std::function<std::uint64_t()>& query) const {
  const std::lock_guard lock(mutex_);
  const auto found = accounts_.find(context);
  if (found == accounts_.end()) return query();
  const std::uint64_t available = query() + found->second.held;
  return available - std::min(available, found->second.needed);
}

}  // namespace medusa
