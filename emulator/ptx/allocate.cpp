// nvcc gives each value a register of its own, which would cost a warp hundreds of kilobytes.
// Liveness lets registers share memory, and tells which few need poison when a warp starts.
#include <algorithm>
#include <utility>

#include "emulator/ptx/program.hpp"

namespace medusa::emulator::ptx {
namespace {

constexpr u32 nowhere = ~u32{0};

struct basic_block {
  u32 first = 0;
  u32 last = 0;
  std::vector<u32> successors;
  std::vector<u32> predecessors;
};

struct interval {
  u32 first = nowhere;
  u32 last = 0;
  bool live_at_entry = false;

  void cover(u32 position) {
    first = std::min(first, position);
    last = std::max(last, position);
  }
};

bool jumps(const instruction& step) {
  return step.control == flow::branch || step.control == flow::indexed_branch || step.control == flow::exit;
}

bool is_guarded(const instruction& step) { return step.guard != 0 || step.guard_flip != 0; }

std::vector<basic_block> find_blocks(const program& kernel) {
  std::vector<basic_block> blocks;
  std::vector<u32> block_of(kernel.code.size());
  for (u32 i = 0; i < kernel.code.size(); ++i) {
    if (i == 0 || kernel.code[i].control == flow::join || jumps(kernel.code[i - 1])) blocks.push_back({i});
    blocks.back().last = i;
    block_of[i] = static_cast<u32>(blocks.size() - 1);
  }
  for (u32 b = 0; b < blocks.size(); ++b) {
    const instruction& end = kernel.code[blocks[b].last];
    std::vector<u32>& successors = blocks[b].successors;
    if (!jumps(end) || is_guarded(end)) successors.push_back(b + 1);
    if (end.control == flow::branch) successors.push_back(block_of[end.target]);
    if (end.control == flow::indexed_branch) {
      for (const u32 target : kernel.branch_tables[end.target]) successors.push_back(block_of[target]);
    }
    std::ranges::sort(successors);
    for (const u32 next : successors) blocks[next].predecessors.push_back(b);
  }
  return blocks;
}

// Reverse postorder puts the place where paths meet after all of them, wherever the text has it.
// Visiting later blocks first keeps the text's order where that already holds.
void rank_instructions(program& kernel, std::vector<basic_block> blocks) {
  auto rank = static_cast<u32>(kernel.code.size());
  std::vector<bool> seen(blocks.size());
  std::vector<u32> path{0};
  seen[0] = true;
  while (!path.empty()) {
    basic_block& current = blocks[path.back()];
    if (current.successors.empty()) {
      for (u32 i = current.last + 1; i-- > current.first;) kernel.code[i].rank = --rank;
      path.pop_back();
      continue;
    }
    const u32 next = current.successors.back();
    current.successors.pop_back();
    if (!seen[next]) path.push_back(next);
    seen[next] = true;
  }
}

std::vector<interval> find_intervals(const program& kernel, const std::vector<basic_block>& blocks,
                                     const std::vector<virtual_register>& registers) {
  std::vector<interval> intervals(registers.size());
  std::vector<std::vector<u32>> written_in(registers.size());
  std::vector<std::vector<u32>> needed_by(registers.size());  // blocks that read it before they write it
  for (u32 b = 0; b < blocks.size(); ++b) {
    for (u32 i = blocks[b].first; i <= blocks[b].last; ++i) {
      const instruction& step = kernel.code[i];
      const auto read = [&](u32 r) {
        intervals[r].cover(i);
        if (written_in[r].empty() || written_in[r].back() != b) needed_by[r].push_back(b);
      };
      read(step.guard);
      for (u32 k = step.outputs; k < step.count; ++k) read(step.operands[k].at);
      for (u32 k = 0; k < step.outputs; ++k) {
        const u32 r = step.operands[k].at;
        intervals[r].cover(i);
        if (!is_guarded(step) || registers[r].temporary) written_in[r].push_back(b);
      }
    }
  }
  for (const preset& fixed : kernel.presets) needed_by[fixed.where.at].clear();

  std::vector<u32> visited(blocks.size(), nowhere);
  for (u32 r = 0; r < registers.size(); ++r) {
    std::vector<u32>& pending = needed_by[r];
    while (!pending.empty()) {
      const u32 b = pending.back();
      pending.pop_back();
      if (std::exchange(visited[b], r) == r) continue;
      intervals[r].cover(blocks[b].first);
      if (b == 0) intervals[r].live_at_entry = true;
      for (const u32 before : blocks[b].predecessors) {
        intervals[r].cover(blocks[before].last);
        if (!std::ranges::binary_search(written_in[r], before)) pending.push_back(before);
      }
    }
  }
  return intervals;
}

// Hands out byte offsets. Masks are packed sixteen to a cache line.
class register_file {
 public:
  u32 take(storage held) {
    std::vector<u32>& spare = spare_[static_cast<std::size_t>(held)];
    if (spare.empty() && held == storage::mask) {
      for (u32 i = 16; i-- > 0;) spare.push_back(size_ + 4 * i);
      size_ += 64;
    } else if (spare.empty()) {
      spare.push_back(size_);
      size_ += warp_size * (held == storage::wide ? 8 : 4);
    }
    const u32 offset = spare.back();
    spare.pop_back();
    return offset;
  }
  void give_back(storage held, u32 offset) { spare_[static_cast<std::size_t>(held)].push_back(offset); }
  [[nodiscard]] u32 size() const { return size_; }

 private:
  std::array<std::vector<u32>, 3> spare_;
  u32 size_ = 0;
};

}  // namespace

void allocate_registers(program& kernel, const std::vector<virtual_register>& registers) {
  const std::vector<basic_block> blocks = find_blocks(kernel);
  rank_instructions(kernel, blocks);
  const std::vector<interval> intervals = find_intervals(kernel, blocks, registers);

  register_file file;
  std::vector<u32> offsets(registers.size(), nowhere);
  for (preset& fixed : kernel.presets) {
    offsets[fixed.where.at] = file.take(fixed.where.held);
    fixed.where.at = offsets[fixed.where.at];
  }
  std::vector<std::vector<u32>> starting(kernel.code.size());
  std::vector<std::vector<u32>> ending(kernel.code.size());
  for (u32 r = 0; r < registers.size(); ++r) {
    if (offsets[r] != nowhere || intervals[r].first == nowhere) continue;
    starting[intervals[r].first].push_back(r);
    ending[intervals[r].last].push_back(r);
  }
  for (u32 i = 0; i < kernel.code.size(); ++i) {
    for (const u32 r : starting[i]) {
      offsets[r] = file.take(registers[r].held);
      if (intervals[r].live_at_entry) kernel.poisoned.push_back({offsets[r], registers[r].held});
    }
    for (const u32 r : ending[i]) file.give_back(registers[r].held, offsets[r]);
    instruction& step = kernel.code[i];
    step.guard = offsets[step.guard];
    for (u32 k = 0; k < step.count; ++k) step.operands[k].at = offsets[step.operands[k].at];
  }
  kernel.register_bytes = file.size();
}

}  // namespace medusa::emulator::ptx
