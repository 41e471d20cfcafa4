// A block's memory: setting it up, and checking accesses to it.
#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "emulator/ptx/machine.hpp"

namespace medusa::emulator::ptx {
namespace {

constexpr u64 most_local_bytes = 512 << 10;
constexpr u64 most_shared_bytes = 1 << 20;

std::string_view space_name(space where) {
  switch (where) {
    case space::global: return "global";
    case space::constant: return "constant";
    case space::shared: return "shared";
    case space::local: return "local";
    case space::param: return "parameter";
    default: return "generic";
  }
}

void fill_lanes(const warp& w, value where, u64 bits) {
  if (where.held == storage::mask) w.mask_at(where.at) = (bits & 1) != 0 ? all_lanes : 0;
  if (where.held == storage::narrow) std::fill_n(w.lanes_of<u32>(where), warp_size, static_cast<u32>(bits));
  if (where.held == storage::wide) std::fill_n(w.lanes_of<u64>(where), warp_size, bits);
}

}  // namespace

void shuffle(std::span<u8> order, u64 seed) {
  std::iota(order.begin(), order.end(), u8{0});
  std::ranges::shuffle(order, std::minstd_rand(seed * 0x9e3779b97f4a7c15 >> 32));
}

block::block(const program& kernel, const launch& work)
    : kernel(kernel),
      work(work),
      shared_bytes_(kernel.dynamic_shared_offset + work.dynamic_shared_bytes),
      local_stride_(round_up(kernel.local_bytes, 16)),
      threads_(work.block[0] * work.block[1] * work.block[2]),
      warps_((threads_ + warp_size - 1) / warp_size) {
  if (kernel.local_bytes > most_local_bytes || shared_bytes_ > most_shared_bytes) {
    throw fault(fault_kind::invalid_ptx,
                fmt::format("kernel {} needs {} bytes of local and {} of shared memory, more than a GPU has",
                            kernel.name, kernel.local_bytes, shared_bytes_));
  }
  std::iota(lane_order.begin(), lane_order.end(), u8{0});
  std::iota(warp_order_.begin(), warp_order_.end(), u8{0});
  const u64 warp_bytes = kernel.register_bytes + local_stride_ * warp_size;
  const u64 shared_offset = warp_bytes * warps_.size();
  const u64 parameter_offset = round_up(shared_offset + shared_bytes_, sizeof(cache_line));
  memory_ = std::make_unique_for_overwrite<cache_line[]>(
      (parameter_offset + kernel.parameter_bytes) / sizeof(cache_line) + 1);
  auto* const memory = reinterpret_cast<std::byte*>(memory_.get());
  shared_ = memory + shared_offset;
  parameters_ = memory + parameter_offset;
  std::copy_n(work.parameters.begin(), kernel.parameter_bytes, parameters_);
  for (unsigned i = 0; i < warps_.size(); ++i) {
    warp& w = warps_[i];
    w.registers = memory + i * warp_bytes;
    w.local = w.registers + kernel.register_bytes;
    w.owner = this;
    w.index = i;
    // Vector operations compute every lane, so even those that never run must hold something.
    std::memset(w.registers, poison, kernel.register_bytes);
    for (const preset& fixed : kernel.presets) fill(fixed, w);
  }
}

std::array<unsigned, 3> block::thread_index(unsigned thread) const {
  if (thread < work.block[0]) return {thread, 0, 0};
  return {thread % work.block[0], thread / work.block[0] % work.block[1],
          thread / work.block[0] / work.block[1]};
}

void block::fill(const preset& fixed, const warp& w) const {
  using enum preset::source;
  const auto uniform = [&](u64 bits) { fill_lanes(w, fixed.where, bits + fixed.addend); };
  const auto by_lane = [&](auto bits) {
    for (unsigned l = 0; l < warp_size; ++l) w.write(fixed.where, l, bits(l));
  };
  const auto within_cluster = [&](std::size_t axis) { return index_[axis] % work.cluster[axis]; };
  const std::size_t axis = fixed.index;
  switch (fixed.from) {
    case literal: return uniform(0);
    case variable: return uniform(work.variable_addresses[fixed.index]);
    case dynamic_shared_bytes: return uniform(work.dynamic_shared_bytes);
    case grid_workspace: return uniform(static_cast<u32>(work.grid_workspace >> fixed.index));
    case preset::source::thread_index:
      return by_lane([&](unsigned l) { return this->thread_index(w.index * warp_size + l)[axis]; });
    case block_size: return uniform(work.block[axis]);
    case grid_size: return uniform(work.grid[axis]);
    case lane: return by_lane([](unsigned l) { return l; });
    case lane_mask:
      return by_lane([&](unsigned l) {
        const u32 lower = lane_bits[l] - 1;
        return ((fixed.index & 1) != 0 ? lower : 0) | ((fixed.index & 2) != 0 ? lane_bits[l] : 0) |
               ((fixed.index & 4) != 0 ? ~lower << 1 : 0);
      });
    case warp_index: return uniform(w.index);
    case cluster_size: return uniform(work.cluster[axis]);
    case cluster_count: return uniform(work.grid[axis] / work.cluster[axis]);
    case cluster_blocks: return uniform(u64{work.cluster[0]} * work.cluster[1] * work.cluster[2]);
    case block_index: return uniform(index_[axis]);
    case cluster_index: return uniform(index_[axis] / work.cluster[axis]);
    case index_in_cluster: return uniform(within_cluster(axis));
    case rank_in_cluster:
      return uniform(within_cluster(0) +
                     work.cluster[0] * (within_cluster(1) + work.cluster[1] * within_cluster(2)));
  }
}

void block::start(u64 linear_index) {
  const u64 row = linear_index / work.grid[0];
  index_ = {static_cast<unsigned>(linear_index % work.grid[0]), static_cast<unsigned>(row % work.grid[1]),
            static_cast<unsigned>(row / work.grid[1])};
  if (is_shuffled(kernel, work)) {
    const u64 seed = work.order_seed.value_or(0) + 2 * linear_index;
    shuffle(lane_order, seed);
    shuffle(std::span(warp_order_).first(warps_.size()), seed + 1);
  }
  std::memset(shared_, poison, shared_bytes_);
  for_each_lane(open_barriers_, [&](unsigned id) { barriers_[id] = {}; });
  open_barriers_ = 0;
  live_warps_ = static_cast<unsigned>(warps_.size());
  for (warp& w : warps_) {
    w.live = static_cast<u32>(low_bits(std::min(warp_size, threads_ - w.index * warp_size)));
    w.groups[0] = {0, w.live};
    w.group_count = 1;
    w.stale_polls = w.loops = 0;
    std::memset(w.local, poison, local_stride_ * warp_size);
    for (const value& unwritten : kernel.poisoned) fill_lanes(w, unwritten, ~u64{0});
    for (const preset& fixed : kernel.presets) {
      if (fixed.from >= preset::source::block_index) fill(fixed, w);
    }
  }
}

window block::find_region(u64 address) {
  const std::optional<region> found = work.memory != nullptr ? work.memory->find(address) : std::nullopt;
  if (!found) return {};
  return regions_[next_region_++ % regions_.size()] = {found->begin, found->end - found->begin, found->host,
                                                       0, found->writable};
}

std::byte* block::locate(const instruction& step, const warp& w, unsigned lane, space where, u64 address,
                         unsigned size, bool writes) {
  const auto refuse = [&](fault_kind kind, std::string_view why) {
    fail(kind, step, w, lane,
         fmt::format("{}-byte {} {} address {:#x}, which is {}", size, writes ? "write to" : "read of",
                     space_name(where), address, why));
  };
  const window found = find_window(w, where, address);
  const u64 offset = address - found.begin;
  if (found.host == nullptr) refuse(fault_kind::illegal_address, "not mapped");
  if ((address & (size - 1)) != 0) refuse(fault_kind::misaligned_address, "misaligned");
  if (offset >= found.size || found.size - offset < size) {
    refuse(fault_kind::illegal_address,
           fmt::format("out of range: {} bytes start at {:#x}", found.size, found.begin));
  }
  if (writes && !found.writable) refuse(fault_kind::illegal_address, "read-only");
  return found.host + offset + lane * found.lane_stride;
}

void block::fail(fault_kind kind, const instruction& step, const warp& w, unsigned lane,
                 std::string_view what) const {
  const auto thread = thread_index(w.index * warp_size + lane);
  throw fault(kind,
              fmt::format("kernel {}, block ({},{},{}), thread ({},{},{}), PTX line {}: {}", kernel.name,
                          index_[0], index_[1], index_[2], thread[0], thread[1], thread[2], step.line, what));
}

}  // namespace medusa::emulator::ptx
