#include "runtime/ranks/peers.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "runtime/ranks/block_socket.hpp"

namespace medusa {
namespace {

constexpr std::array<char, 16> handle_magic{"medusa ipc 1"};

struct handle_fields {
  std::array<char, 16> magic = handle_magic;
  std::uint64_t token = 0;
  std::uint64_t address = 0;
  std::uint64_t serial = 0;
  std::uint64_t rank = 0;
  std::array<std::uint64_t, 2> unused{};
};

}  // namespace

// The token is chosen at first use, because ranks that are forked from one process must not share it.
std::uint64_t peer_memory::token() {
  const std::lock_guard lock(mutex_);
  if (token_ == 0) token_ = random_number() | 1;
  return token_;
}

std::uint64_t peer_memory::serve() {
  const std::uint64_t own = token();
  const std::lock_guard lock(mutex_);
  if (!is_serving_)
    serve_blocks(
        own, [this](std::uint64_t address, std::uint64_t serial) { return memory_.share(address, serial); });
  is_serving_ = true;
  return own;
}

CUipcMemHandle peer_memory::handle_for(const allocation& exported, std::uint32_t rank) {
  const handle_fields fields{
      .token = serve(), .address = exported.record.address, .serial = exported.serial, .rank = rank};
  memory_.mark_exported(exported.record.address);
  return std::bit_cast<CUipcMemHandle>(fields);
}

bool peer_memory::is_medusa_handle(const CUipcMemHandle& handle) {
  return std::bit_cast<handle_fields>(handle).magic == handle_magic;
}

std::uint64_t peer_memory::open(const CUipcMemHandle& handle, std::uint32_t stage_id, std::uint32_t device,
                                bool repeats) {
  const auto fields = std::bit_cast<handle_fields>(handle);
  const std::lock_guard lock(mutex_);
  if (fields.token == token_) throw driver_error("cuIpcOpenMemHandle", CUDA_ERROR_INVALID_CONTEXT);
  for (opening& one : open_) {
    if (one.token != fields.token || one.local.record.peer_address != fields.address ||
        one.local.device != device || (one.peer_serial != 0 && one.peer_serial != fields.serial)) {
      continue;
    }
    const std::optional<allocation> now = memory_.find(one.local.record.address);
    if (!now || now->serial != one.local.serial)
      continue;  // it was freed with its context, or undone by a miss
    ++one.count;
    return one.local.record.address;
  }
  shared_block block;
  try {
    block = fetch_block(fields.token, fields.address, fields.serial);
  } catch (const error& failure) {
    fail("the buffer at {:#x} of rank {} cannot be opened: {}", fields.address, fields.rank, failure.what());
  }
  const std::uint64_t address = memory_.allocate({.kind = memory_kind::imported,
                                                  .stage_id = repeats ? stage_id : 0,
                                                  .device = device,
                                                  .size = block.size,
                                                  .imported = &block,
                                                  .peer_rank = static_cast<std::uint32_t>(fields.rank),
                                                  .peer_address = fields.address,
                                                  .repeats = repeats});
  open_.push_back({fields.token, fields.serial, 1, memory_.find(address).value()});
  return address;
}

void peer_memory::reopen(const allocation_record& record, std::uint64_t peer_token) {
  const shared_block block = fetch_block(peer_token, record.peer_address, 0);
  if (block.size != record.key.group.size) {
    fail("rank {} has {} bytes where it had {}", record.peer_rank, block.size, record.key.group.size);
  }
  memory_.recreate(record, record.key.group.device, &block);
  const std::lock_guard lock(mutex_);
  open_.push_back({peer_token, 0, std::max(record.flags, 1U), memory_.find(record.address).value()});
}

void peer_memory::close(const allocation& imported) {
  {
    const std::lock_guard lock(mutex_);
    const auto found =
        std::ranges::find(open_, imported.serial, [](const opening& one) { return one.local.serial; });
    if (found != open_.end() && --found->count != 0) return;
    if (found != open_.end()) open_.erase(found);
  }
  memory_.free(imported.record.address);
}

peer_memory::origin peer_memory::origin_of(const allocation& imported) {
  const std::lock_guard lock(mutex_);
  const auto found =
      std::ranges::find(open_, imported.serial, [](const opening& one) { return one.local.serial; });
  return found == open_.end() ? origin{} : origin{found->token, found->count};
}

}  // namespace medusa
