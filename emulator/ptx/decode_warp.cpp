// Instructions that involve other threads: shuffles, votes, reductions and barriers.
#include <algorithm>

#include "emulator/ptx/decoder.hpp"
#include "emulator/ptx/machine.hpp"
#include "emulator/ptx/operations.hpp"

namespace medusa::emulator::ptx {
namespace {

enum class direction : u8 { up, down, butterfly, indexed };

// The operands are the two results, the value, the lane, the segment and bound, and the members.
// A lane that reads from one that takes no part gets poison.
template <direction Direction>
struct shuffle {
  static void run(const instruction& step, warp& w, u32 lanes) {
    const u32* const values = w.lanes_of<u32>(step.operands[2]);
    const u32* const choices = w.lanes_of<u32>(step.operands[3]);
    const u32* const limits = w.lanes_of<u32>(step.operands[4]);
    const u32* const members = w.lanes_of<u32>(step.operands[5]);
    alignas(64) s32 sources[warp_size];
    alignas(64) u32 results[warp_size];
    u32 in_range = 0;
#pragma omp simd reduction(| : in_range)
    for (s32 lane = 0; lane < s32{warp_size}; ++lane) {
      const auto choice = static_cast<s32>(choices[lane] & 31);
      const auto segment = static_cast<s32>(limits[lane] >> 8 & 31);
      const s32 bound = (lane & segment) | (static_cast<s32>(limits[lane] & 31) & ~segment);
      const s32 source = Direction == direction::up          ? lane - choice
                         : Direction == direction::down      ? lane + choice
                         : Direction == direction::butterfly ? lane ^ choice
                                                             : (lane & segment) | (choice & ~segment);
      const bool valid = Direction == direction::up ? source >= bound : source <= bound;
      sources[lane] = valid ? source : lane;
      in_range |= lane_bits[lane] & -u32{valid};
    }
    for (unsigned lane = 0; lane < warp_size; ++lane) results[lane] = values[sources[lane]];
#pragma omp simd
    for (unsigned lane = 0; lane < warp_size; ++lane)
      results[lane] |= ((lanes & members[lane]) >> sources[lane] & 1) - 1;
    blend(w.lanes_of<u32>(step.operands[0]), results, lanes);
    u32& predicate = w.mask_at(step.operands[1].at);
    predicate = (predicate & ~lanes) | (in_range & lanes);
  }
};

// Gives each lane `answer(lane, its partners)`. No result is written until all are known.
template <class Answer>
void answer_each(const instruction& step, warp& w, u32 lanes, std::size_t output, Answer answer) {
  const u32* const members = w.lanes_of<u32>(step.operands[step.count - 1]);
  std::array<u64, warp_size> results{};
  for_each_lane(lanes, [&](unsigned lane) { results[lane] = answer(lane, members[lane] & lanes); });
  for_each_lane(lanes, [&](unsigned lane) { w.write(step.operands[output], lane, results[lane]); });
}

void vote(const instruction& step, warp& w, u32 lanes) {
  answer_each(step, w, lanes, 0, [&](unsigned, u32 partners) {
    const u32 ayes = w.mask_at(step.operands[1].at) & partners;
    const u32 answers[] = {ayes == partners, ayes != 0, ayes == partners || ayes == 0, ayes};
    return answers[step.mode.variant];
  });
}

void match(const instruction& step, warp& w, u32 lanes) {
  const auto equal_lanes = [&](unsigned lane, u32 partners) {
    u32 equal = 0;
    for_each_lane(partners, [&](unsigned other) {
      if (w.read(step.operands[2], other) == w.read(step.operands[2], lane)) equal |= lane_bits[other];
    });
    return step.mode.variant == 0 || equal == partners ? equal : 0;
  };
  answer_each(step, w, lanes, 1,
              [&](unsigned lane, u32 partners) { return equal_lanes(lane, partners) == partners; });
  answer_each(step, w, lanes, 0, equal_lanes);
}

void reduce(const instruction& step, warp& w, u32 lanes) {
  u32 known_partners = 0;
  s64 total = 0;
  answer_each(step, w, lanes, 0, [&](unsigned, u32 partners) {
    if (partners != known_partners) {
      known_partners = partners;
      total = static_cast<s64>(w.read(step.operands[1], first_lane(partners)));
      for_each_lane(partners & (partners - 1), [&](unsigned other) {
        const auto next = static_cast<s64>(w.read(step.operands[1], other));
        const s64 totals[] = {total + next, std::min(total, next), std::max(total, next),
                              total & next, total | next,          total ^ next};
        total = totals[step.mode.variant];
      });
    }
    return static_cast<u64>(total);
  });
}

void elect(const instruction& step, warp& w, u32 lanes) {
  answer_each(step, w, lanes, 1, [](unsigned lane, u32 partners) { return lane == first_lane(partners); });
  answer_each(step, w, lanes, 0, [](unsigned, u32 partners) { return first_lane(partners); });
}

void active_mask(const instruction& step, warp& w, u32 lanes) {
  for_each_lane(lanes, [&](unsigned lane) { w.write(step.operands[0], lane, lanes); });
}

// `d` or `d|p`.
std::vector<value> outputs_with_predicate(decoder& d) {
  const operand& written = d.at(0);
  if (written.shape != operand::form::pair) return {d.output(written, type::b32), d.temporary(type::pred)};
  return {d.output(written.items[0], type::b32), d.output(written.items[1], type::pred)};
}

void emit_synchronized(decoder& d, handler run, const std::vector<value>& outputs,
                       std::vector<value> inputs) {
  d.take_one("sync");
  inputs.push_back(d.input(inputs.size() + (outputs.empty() ? 0 : 1), type::b32));
  d.emit(run, outputs, inputs).control = flow::warp_sync;
}

void decode_shuffle(decoder& d) {
  const handler by_direction[] = {compiled_for<shuffle<direction::up>>(d.level),
                                  compiled_for<shuffle<direction::down>>(d.level),
                                  compiled_for<shuffle<direction::butterfly>>(d.level),
                                  compiled_for<shuffle<direction::indexed>>(d.level)};
  const type t = d.take_type("b32");
  emit_synchronized(d, by_direction[d.take_one("up down bfly idx")], outputs_with_predicate(d),
                    {d.input(1, t), d.input(2, t), d.input(3, t)});
}

// Blocks run one after another, so the blocks of a cluster cannot wait for each other or share memory.
void run_lone_block_check(const instruction& step, warp& w, u32 lanes) {
  if (w.owner->work.cluster == std::array{1U, 1U, 1U}) return;
  w.owner->fail(fault_kind::unsupported_instruction, step, w, first_lane(lanes),
                "cluster barriers and mapa are implemented only for clusters of one block");
}

// Threads meet where they wait. That is no earlier than where they arrive, so no thread goes on too soon.
void decode_cluster_barrier(decoder& d) {
  const bool waits = d.take_one("arrive wait") == 1;
  d.take_any(waits ? "acquire" : "release relaxed");
  d.take("aligned");
  d.emit(run_lone_block_check, {}, {});
  if (!waits) return;
  d.mode.variant = static_cast<u8>(barrier_kind::cluster);
  d.emit(nullptr, {}, {d.literal(0, type::u32), d.literal(0, type::u32)}).control = flow::barrier;
}

// A lone block's address in any block of its cluster is its own.
void decode_cluster_address(decoder& d) {
  const type t = d.take_type("u64");
  d.input(2, type::u32);
  d.emit(run_lone_block_check, {}, {});
  d.copy(d.output(0, t), d.input(1, t));
}

void decode_barrier(decoder& d) {
  if (d.take("warp")) return emit_synchronized(d, nullptr, {}, {});
  if (d.take("cluster")) return decode_cluster_barrier(d);
  d.take("cta");
  d.take("aligned");
  d.mode.variant = d.take_one("sync arrive red");
  const bool reduces = d.mode.variant == 2;
  std::vector<value> outputs;
  if (reduces) {
    d.mode.variant += d.take_one("popc and or");
    const bool counts = static_cast<barrier_kind>(d.mode.variant) == barrier_kind::count;
    outputs.push_back(d.output(0, d.take_type(counts ? "u32" : "pred")));
  }
  std::size_t next = outputs.size();
  std::vector<value> inputs{d.input(next++, type::u32)};
  const bool counted = d.operand_count() > next + outputs.size();
  inputs.push_back(counted ? d.input(next++, type::u32) : d.literal(0, type::u32));
  if (reduces) inputs.push_back(d.input(next, type::pred));
  d.emit(nullptr, outputs, inputs).control = flow::barrier;
}

}  // namespace

bool decode_warp(decoder& d) {
  const std::string_view name = d.name();
  modifiers& mode = d.mode;
  if (name == "shfl") {
    decode_shuffle(d);
  } else if (name == "bar" || name == "barrier") {
    decode_barrier(d);
  } else if (name == "mapa") {
    decode_cluster_address(d);
  } else if (name == "vote") {
    mode.variant = d.take_one("all any uni ballot");
    emit_synchronized(d, vote, {d.output(0, d.take_type(mode.variant == 3 ? "b32" : "pred"))},
                      {d.input(1, type::pred)});
  } else if (name == "match") {
    mode.variant = d.take_one("any all");
    emit_synchronized(d, match, outputs_with_predicate(d), {d.input(1, d.take_type("b32 b64"))});
  } else if (name == "redux") {
    mode.variant = d.take_one("add min max and or xor");
    const type t = d.take_type(mode.variant < 3 ? "u32 s32" : "b32");
    emit_synchronized(d, reduce, {d.output(0, t)}, {d.input(1, t)});
  } else if (name == "elect") {
    emit_synchronized(d, elect, outputs_with_predicate(d), {});
  } else if (name == "activemask") {
    d.emit(active_mask, {d.output(0, d.take_type("b32"))}, {});
  } else if (name == "nanosleep") {
    d.emit(run_sleep, {}, {d.input(0, d.take_type("u32"))});
  } else if (name == "griddepcontrol") {
    d.take_one("launch_dependents wait");  // a kernel starts only when the one before it has ended
  } else {
    return false;
  }
  return true;
}

}  // namespace medusa::emulator::ptx
