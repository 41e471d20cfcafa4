// A kernel, decoded: one flat list of instructions, with its callees expanded in place.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "emulator/ptx/syntax.hpp"

namespace medusa::emulator::ptx {

inline constexpr unsigned warp_size = 32;
inline constexpr u32 all_lanes = ~u32{0};

// How a warp holds a register: one bit a lane, or an array of 32-bit or of 64-bit values.
// Bits above a register's own width are unspecified, so whatever reads it drops them.
enum class storage : u8 { mask, narrow, wide };

constexpr storage storage_of(type t) {
  return t == type::pred ? storage::mask : bits_of(t) == 64 ? storage::wide : storage::narrow;
}

// An operand. `at` numbers a virtual register until allocate_registers makes it a byte offset.
struct value {
  u32 at = 0;
  storage held = storage::mask;
  type as = type::pred;
};

enum class rounding : u8 { nearest, zero, down, up, away };

struct modifiers {
  type as = type::b32;
  type from = type::b32;
  space where = space::generic;
  rounding round = rounding::nearest;
  bool flush = false;     // .ftz
  bool saturate = false;  // .sat
  bool relu = false;
  bool finite = false;  // .satfinite
  bool polls = false;   // a load that another thread's store may be meant for
  u8 variant = 0;       // the opcode's own choice, such as a comparison
};

enum class flow : u8 {
  next,
  join,  // a label, where lanes may meet again
  branch,
  indexed_branch,
  exit,
  warp_sync,  // runs once the lanes that its last operand names have arrived
  barrier,
};

enum class barrier_kind : u8 { sync, arrive, count, all, any, cluster };

struct instruction;
struct warp;
using handler = void (*)(const instruction&, warp&, u32 lanes);

// One lane's result. Each input comes extended to 64 bits as its type says.
using scalar_function = u64 (*)(const modifiers&, const u64* inputs);

struct instruction {
  handler run = nullptr;
  u32 guard = 0;  // a predicate; register 0 is always true
  u32 guard_flip = 0;
  flow control = flow::next;
  u8 outputs = 0;  // the operands start with these
  u8 count = 0;
  u64 offset = 0;  // added to an address
  u32 target = 0;  // an instruction, or one of program::branch_tables
  u32 rank = 0;    // of diverged lanes, those at the lowest rank run first
  scalar_function scalar = nullptr;
  modifiers mode;
  unsigned line = 0;
  std::array<value, 15> operands{};  // last, because most instructions never touch most of them
};

// A register that is filled before a warp starts, and never written.
struct preset {
  // Those from `block_index` on differ between blocks.
  enum class source : u8 {
    literal,
    variable,
    dynamic_shared_bytes,
    grid_workspace,  // 32 bits of its address, from bit `index` on
    thread_index,
    block_size,
    grid_size,
    lane,
    lane_mask,  // `index` is a set of 1 for lower lanes, 2 for this one and 4 for higher ones
    warp_index,
    cluster_size,
    cluster_count,
    cluster_blocks,
    block_index,
    cluster_index,
    index_in_cluster,
    rank_in_cluster,
  };
  source from = source::literal;
  u64 index = 0;  // an axis or a variable
  u64 addend = 0;
  value where;
};

// Where a kernel's parameters and shared variables lie.
struct kernel_layout {
  const function* entry = nullptr;
  std::map<const declaration*, u64> offsets;
  u64 static_shared_bytes = 0;
  u64 dynamic_shared_offset = 0;
  u64 local_bytes = 0;
};

struct program {
  std::string name;
  std::vector<instruction> code;
  std::vector<std::vector<u32>> branch_tables;
  std::vector<preset> presets;
  std::vector<value> poisoned;  // registers that may be read before they are written
  std::vector<std::pair<std::size_t, u64>> constant_variables;  // index and size
  u64 register_bytes = 0;
  u64 local_bytes = 0;
  u64 parameter_bytes = 0;
  u64 dynamic_shared_offset = 0;
  bool rounds_atomically =
      false;  // it has a floating-point atomic, or the compare-and-swap that can make one
};

struct virtual_register {
  storage held = storage::mask;
  bool temporary = false;  // lives within one PTX instruction
};

[[nodiscard]] program compile(const syntax& source, const kernel_layout& layout);

// Ranks the instructions, and packs the registers so that a warp's fit in the processor's cache.
void allocate_registers(program& kernel, const std::vector<virtual_register>& registers);

void run_grid(const program& kernel, const launch& work);

}  // namespace medusa::emulator::ptx
