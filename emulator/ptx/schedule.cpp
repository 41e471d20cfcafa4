// Runs a block's warps: divergence, reconvergence, barriers and spinning.
//
// A warp is a set of lane groups. The ready group with the lowest rank runs, and groups that reach
// the same instruction merge. A group that spins or runs long yields, first to the warp's other
// groups and then to the block's other warps, so every thread makes progress, as it does on a GPU.
#include <fmt/core.h>

#include "emulator/ptx/machine.hpp"

namespace medusa::emulator::ptx {
namespace {

using state = lane_group::state;

constexpr unsigned polls_before_yield = 8;
constexpr unsigned loops_per_turn = 1 << 14;

void add_group(warp& w, lane_group added) {
  if (added.lanes == 0) return;
  for (unsigned i = 0; i < w.group_count; ++i) {
    lane_group& other = w.groups[i];
    const bool parked = other.now == state::at_barrier || added.now == state::at_barrier;
    if (other.pc != added.pc || parked) continue;
    other.lanes |= added.lanes;
    other.now = added.now;
    return;
  }
  w.groups[w.group_count++] = added;
}

lane_group take_group(warp& w, unsigned index) {
  const lane_group taken = w.groups[index];
  w.groups[index] = w.groups[--w.group_count];
  return taken;
}

// Moves the groups that `chosen` accepts past the instruction that they wait at.
template <class Choose>
void advance_groups(warp& w, Choose chosen) {
  std::array<lane_group, warp_size> moved;
  unsigned count = 0;
  for (unsigned i = w.group_count; i-- > 0;) {
    if (chosen(w.groups[i])) moved[count++] = take_group(w, i);
  }
  for (unsigned i = 0; i < count; ++i) add_group(w, {moved[i].pc + 1, moved[i].lanes});
}

void wake(warp& w, state from) {
  for (unsigned i = 0; i < w.group_count; ++i) {
    if (w.groups[i].now == from) w.groups[i].now = state::ready;
  }
}

const u32* member_masks(const warp& w, const instruction& step) {
  return w.lanes_of<u32>(step.operands[step.count - 1]);
}

// Those of `lanes` whose partners are all present or have exited.
u32 satisfied_lanes(const warp& w, const instruction& step, u32 lanes, u32 present) {
  const u32* members = member_masks(w, step);
  const u32 absent = w.live & ~present;
  u32 outsiders = 0;
  u32 satisfied = 0;
#pragma omp simd reduction(| : outsiders, satisfied)
  for (unsigned lane = 0; lane < warp_size; ++lane) {
    outsiders |= ~members[lane] & lane_bits[lane];
    satisfied |= (members[lane] & absent) == 0 ? lane_bits[lane] : 0;
  }
  if ((outsiders & lanes) != 0) {
    w.owner->fail(fault_kind::trap, step, w, first_lane(outsiders & lanes),
                  "the thread is not in its own member mask");
  }
  return satisfied & lanes;
}

}  // namespace

void warp::require_all(const instruction& step, u32 lanes) const {
  if (lanes == all_lanes) return;
  owner->fail(fault_kind::trap, step, *this, first_lane(lanes),
              "a matrix instruction needs all 32 threads of its warp");
}

void warp::note_poll(u64 digest) {
  u64& recent = recent_polls[(digest * 0x9e3779b97f4a7c15) >> 60];
  if (recent == digest) {
    ++stale_polls;
    return;
  }
  recent = digest;
  owner->saw_change = true;
}

block::progress block::run_slice() {
  ran_ = spun_ = worked_ = false;
  for (std::size_t turn = 0; turn < warps_.size(); ++turn) run_warp(warps_[warp_order_[turn]]);
  if (live_warps_ == 0) return progress::finished;
  if (!ran_) fail_deadlocked();
  return spun_ && !worked_ ? progress::spinning : progress::working;
}

void block::run_warp(warp& w) {
  // A loop around a barrier that this warp alone completes must not keep the turn for ever.
  for (unsigned steps = 0; steps < 16 * loops_per_turn; ++steps) {
    unsigned best = warp_size;
    for (unsigned i = 0; i < w.group_count; ++i) {
      if (w.groups[i].now != state::ready) continue;
      if (best == warp_size || kernel.code[w.groups[i].pc].rank < kernel.code[w.groups[best].pc].rank)
        best = i;
    }
    if (best == warp_size) {
      if (w.group_count > 1 && release_warp_barriers(w)) continue;
      break;
    }
    ran_ = true;
    run_group(w, take_group(w, best));
  }
  wake(w, state::yielded);
}

// Runs until the group ends, waits or splits, or, if the warp has other groups, until it may meet one.
void block::run_group(warp& w, lane_group group) {
  const instruction* const code = kernel.code.data();
  const instruction* step = code + group.pc;
  const u32 active = group.lanes;
  const bool alone = w.group_count == 0;
  while (true) {
    const u32 lanes = active & (w.mask_at(step->guard) ^ step->guard_flip);
    if (step->control == flow::next) [[likely]] {
      if (lanes != 0) step->run(*step, w, lanes);
      ++step;
      continue;
    }
    if (lanes == 0 || (alone && step->control == flow::join)) {
      ++step;
      if (alone) continue;
      return add_group(w, {static_cast<u32>(step - code), active});
    }
    const auto pc = static_cast<u32>(step - code);
    if (step->control == flow::branch) {
      state next = state::ready;
      if (code[step->target].rank <= step->rank) {
        const bool spins = w.stale_polls >= polls_before_yield;
        const bool ran_long = ++w.loops % loops_per_turn == 0;
        if (spins || ran_long) {
          next = state::yielded;
          (spins ? spun_ : worked_) = true;
          w.stale_polls = 0;
        }
      }
      if (alone && lanes == active && next == state::ready) {
        step = code + step->target + 1;
        continue;
      }
      add_group(w, {pc + 1, active & ~lanes});
      return add_group(w, {step->target, lanes, next});
    }
    if (step->control == flow::warp_sync && alone && satisfied_lanes(w, *step, lanes, lanes) == lanes) {
      if (step->run != nullptr) step->run(*step, w, lanes);
      ++step;
      continue;
    }
    add_group(w, {pc + 1, active & ~lanes});
    switch (step->control) {
      case flow::indexed_branch: return branch_by_index(w, *step, lanes);
      case flow::exit: return exit_lanes(w, lanes);
      case flow::warp_sync: return sync_lanes(w, pc, lanes);
      case flow::barrier: return arrive(w, pc, lanes);
      default: return add_group(w, {pc + 1, lanes});
    }
  }
}

void block::branch_by_index(warp& w, const instruction& step, u32 lanes) {
  const std::vector<u32>& table = kernel.branch_tables[step.target];
  for_each_lane(lanes, [&](unsigned lane) {
    const u64 index = w.read(step.operands[0], lane);
    if (index >= table.size()) {
      fail(fault_kind::trap, step, w, lane, fmt::format("brx.idx has no target {}", index));
    }
    add_group(w, {table[index], lane_bits[lane]});
  });
}

void block::sync_lanes(warp& w, u32 pc, u32 lanes) {
  const instruction& step = kernel.code[pc];
  for (unsigned i = w.group_count; i-- > 0;) {
    if (w.groups[i].pc == pc && w.groups[i].now == state::at_warp_sync) lanes |= take_group(w, i).lanes;
  }
  const u32 satisfied = satisfied_lanes(w, step, lanes, lanes);
  if (satisfied != 0 && step.run != nullptr) step.run(step, w, satisfied);
  add_group(w, {pc + 1, satisfied});
  add_group(w, {pc, lanes & ~satisfied, state::at_warp_sync});
}

// Lanes may meet at different bar.warp.sync instructions.
bool block::release_warp_barriers(warp& w) {
  const auto waits = [&](const lane_group& group) {
    return group.now == state::at_warp_sync && kernel.code[group.pc].run == nullptr;
  };
  u32 waiting = 0;
  for (unsigned i = 0; i < w.group_count; ++i) waiting |= waits(w.groups[i]) ? w.groups[i].lanes : 0;
  bool released = false;
  advance_groups(w, [&](const lane_group& group) {
    const bool free =
        waits(group) && satisfied_lanes(w, kernel.code[group.pc], group.lanes, waiting) == group.lanes;
    released |= free;
    return free;
  });
  return released;
}

// Nothing waits for a thread that has exited.
void block::exit_lanes(warp& w, u32 lanes) {
  const u32 before = w.live;
  w.live &= ~lanes;
  wake(w, state::at_warp_sync);
  if (w.live == 0) {
    --live_warps_;
    worked_ = true;
  }
  for_each_lane(open_barriers_, [&](unsigned id) {
    barrier& open = barriers_[id];
    const u32 arrived = open.arrived[w.index];
    if (w.live != 0 && (before & ~arrived) != 0 && (w.live & ~arrived) == 0) ++open.whole_warps;
    release_if_complete(id);
  });
}

// The operands are the result if there is one, the barrier, its thread count or 0, and the vote.
void block::arrive(warp& w, u32 pc, u32 lanes) {
  const instruction& step = kernel.code[pc];
  const unsigned lane = first_lane(lanes);
  const bool is_clusters = static_cast<barrier_kind>(step.mode.variant) == barrier_kind::cluster;
  const u64 id = is_clusters ? named_barriers : w.read(step.operands[step.outputs], lane);
  const u64 threads = w.read(step.operands[step.outputs + 1], lane);
  if ((id >= named_barriers && !is_clusters) || threads % warp_size != 0) {
    fail(fault_kind::trap, step, w, lane, fmt::format("there is no barrier {} of {} threads", id, threads));
  }
  barrier& reached = barriers_[id];
  open_barriers_ |= 1U << id;
  reached.expected_warps = static_cast<unsigned>(threads / warp_size);
  reached.arrived[w.index] |= lanes;
  if ((w.live & ~reached.arrived[w.index]) == 0) ++reached.whole_warps;
  if (step.outputs != 0) {
    reached.voters += std::popcount(lanes);
    reached.votes += std::popcount(lanes & w.mask_at(step.operands[3].at));
  }
  if (static_cast<barrier_kind>(step.mode.variant) == barrier_kind::arrive) {
    add_group(w, {pc + 1, lanes});
  } else {
    add_group(w, {pc, lanes, state::at_barrier, static_cast<u8>(id)});
  }
  release_if_complete(static_cast<unsigned>(id));
}

void block::release_if_complete(unsigned id) {
  barrier& open = barriers_[id];
  if (open.whole_warps < (open.expected_warps != 0 ? open.expected_warps : live_warps_)) return;
  for (warp& w : warps_) {
    advance_groups(w, [&](const lane_group& group) {
      if (group.now != state::at_barrier || group.barrier != id) return false;
      const instruction& step = kernel.code[group.pc];
      if (step.outputs == 0) return true;
      const auto kind = static_cast<barrier_kind>(step.mode.variant);
      const bool agreed = kind == barrier_kind::all ? open.votes == open.voters : open.votes != 0;
      const u64 result = kind == barrier_kind::count ? open.votes : u64{agreed};
      for_each_lane(group.lanes, [&](unsigned lane) { w.write(step.operands[0], lane, result); });
      return true;
    });
  }
  open = {};
  open_barriers_ &= ~(1U << id);
}

void block::fail_deadlocked() const {
  const warp* stuck = warps_.data();
  while (stuck->group_count == 0) ++stuck;
  const lane_group& group = stuck->groups[0];
  fail(fault_kind::trap, kernel.code[group.pc], *stuck, first_lane(group.lanes),
       "deadlock: the threads that it waits for here are waiting elsewhere");
}

}  // namespace medusa::emulator::ptx
