// The state of a running block and its warps.
#pragma once

#include <bit>
#include <memory>

#include "emulator/ptx/program.hpp"

namespace medusa::emulator::ptx {

// As a float of any width this is a NaN, and as an address it is unmapped.
inline constexpr u8 poison = 0xff;

// Where the other state spaces appear among generic addresses. No host or device address is so high.
inline constexpr unsigned window_shift = 56;
constexpr u64 window_base(space where) {
  return where >= space::shared ? u64{static_cast<u8>(where)} << window_shift : 0;
}

inline constexpr std::array<u32, warp_size> lane_bits = [] {
  std::array<u32, warp_size> bits{};
  for (unsigned lane = 0; lane < warp_size; ++lane) bits[lane] = u32{1} << lane;
  return bits;
}();

inline unsigned first_lane(u32 lanes) { return static_cast<unsigned>(std::countr_zero(lanes)); }

template <class Visit>
void for_each_lane(u32 lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(first_lane(lanes));
}

template <class T>
void blend(T* into, const T* from, u32 lanes) {
#pragma omp simd
  for (unsigned lane = 0; lane < warp_size; ++lane) {
    const T chosen = (lanes & lane_bits[lane]) != 0 ? ~T{0} : 0;
    into[lane] = (from[lane] & chosen) | (into[lane] & ~chosen);
  }
}

// Addresses [begin, begin + size) of one state space. Each lane has its own local memory.
struct window {
  u64 begin = 0;
  u64 size = 0;
  std::byte* host = nullptr;
  u64 lane_stride = 0;
  bool writable = false;
};

// Lanes of a warp that are at the same instruction.
struct lane_group {
  enum class state : u8 { ready, yielded, at_warp_sync, at_barrier };
  u32 pc = 0;
  u32 lanes = 0;
  state now = state::ready;
  u8 barrier = 0;
};

[[nodiscard]] inline bool is_shuffled(const program& kernel, const launch& work) {
  return work.order_seed.has_value() && kernel.rounds_atomically;
}

// Puts the numbers from 0 up into `order`, in an order that the seed chooses.
void shuffle(std::span<u8> order, u64 seed);

class block;

struct warp {
  std::byte* registers = nullptr;
  std::byte* local = nullptr;
  block* owner = nullptr;
  unsigned index = 0;
  u32 live = 0;
  unsigned stale_polls = 0;  // polls that saw nothing new, since the warp last yielded
  unsigned loops = 0;
  unsigned group_count = 0;
  std::array<lane_group, warp_size> groups;
  std::array<u64, 16> recent_polls{};

  template <class T>
  [[nodiscard]] T* lanes_of(value v) const {
    return reinterpret_cast<T*>(registers + v.at);
  }
  [[nodiscard]] u32& mask_at(u32 offset) const { return *reinterpret_cast<u32*>(registers + offset); }

  [[nodiscard]] u64 read(value v, unsigned lane) const {
    if (v.held == storage::mask) return mask_at(v.at) >> lane & 1;
    return extend(v.held == storage::wide ? lanes_of<u64>(v)[lane] : lanes_of<u32>(v)[lane], v.as);
  }

  void write(value v, unsigned lane, u64 bits) const {
    if (v.held == storage::mask) {
      mask_at(v.at) = (mask_at(v.at) & ~lane_bits[lane]) | static_cast<u32>(bits & 1) << lane;
    } else if (v.held == storage::wide) {
      lanes_of<u64>(v)[lane] = extend(bits, v.as);
    } else {
      lanes_of<u32>(v)[lane] = static_cast<u32>(extend(bits, v.as));
    }
  }

  // For an instruction that is undefined unless the whole warp runs it. Throws fault.
  void require_all(const instruction& step, u32 lanes) const;

  // Notes a digest of the addresses and values that a poll saw. A warp that sees nothing new spins.
  void note_poll(u64 digest);
};

// Runs blocks of one launch, one after another, in slices.
class block {
 public:
  enum class progress : u8 { finished, working, spinning };

  block(const program& kernel, const launch& work);
  block(const block&) = delete;
  block& operator=(const block&) = delete;

  void start(u64 linear_index);
  progress run_slice();  // gives each warp a turn

  // The window that holds `address`, or an empty one.
  [[nodiscard]] window find_window(const warp& w, space where, u64 address) {
    u64 base = 0;
    if (where == space::generic) {
      where = static_cast<space>(address >> window_shift);
      base = window_base(where);
    }
    if (where == space::shared) return {base, shared_bytes_, shared_, 0, true};
    if (where == space::local) return {base, kernel.local_bytes, w.local, local_stride_, true};
    if (where == space::param) return {base, kernel.parameter_bytes, parameters_, 0, false};
    for (const window& cached : regions_) {
      if (address - cached.begin < cached.size) return cached;
    }
    return find_region(address);
  }

  // One lane's access, which is checked, and aligned to its size. Throws fault.
  [[nodiscard]] std::byte* locate(const instruction& step, const warp& w, unsigned lane, space where,
                                  u64 address, unsigned size, bool writes);

  [[noreturn]] void fail(fault_kind kind, const instruction& step, const warp& w, unsigned lane,
                         std::string_view what) const;

  const program& kernel;
  const launch& work;
  bool saw_change = false;                 // a poll saw something new; cleared by whoever backs off
  std::array<u8, warp_size> lane_order{};  // in which the lanes of an atomic instruction take effect

 private:
  struct barrier {
    std::array<u32, 32> arrived{};  // lanes of each warp
    unsigned whole_warps = 0;
    unsigned expected_warps = 0;  // 0 for all that are live
    unsigned votes = 0;
    unsigned voters = 0;
  };

  void fill(const preset& fixed, const warp& w) const;
  [[nodiscard]] std::array<unsigned, 3> thread_index(unsigned thread) const;
  [[nodiscard]] window find_region(u64 address);

  void run_warp(warp& w);
  void run_group(warp& w, lane_group group);
  void branch_by_index(warp& w, const instruction& step, u32 lanes);
  void sync_lanes(warp& w, u32 pc, u32 lanes);
  bool release_warp_barriers(warp& w);
  void exit_lanes(warp& w, u32 lanes);
  void arrive(warp& w, u32 pc, u32 lanes);
  void release_if_complete(unsigned id);
  [[noreturn]] void fail_deadlocked() const;

  struct alignas(64) cache_line {
    std::array<std::byte, 64> bytes;
  };
  std::unique_ptr<cache_line[]> memory_;
  std::byte* shared_ = nullptr;
  std::byte* parameters_ = nullptr;
  u64 shared_bytes_ = 0;
  u64 local_stride_ = 0;
  unsigned threads_ = 0;
  std::array<unsigned, 3> index_{};
  std::vector<warp> warps_;
  std::array<u8, 32> warp_order_{};  // in which the warps take their turns
  unsigned live_warps_ = 0;
  static constexpr unsigned named_barriers = 16;
  std::array<barrier, named_barriers + 1> barriers_;  // the last is the cluster's
  unsigned open_barriers_ = 0;                        // a bit for each that has arrivals
  std::array<window, 8> regions_{};
  unsigned next_region_ = 0;
  bool ran_ = false;  // in this slice
  bool spun_ = false;
  bool worked_ = false;  // a warp used up its turn, or ended
};

}  // namespace medusa::emulator::ptx
