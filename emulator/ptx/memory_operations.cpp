// Every access that a kernel makes to memory. This file is compiled without ThreadSanitizer:
// a race between a kernel's threads is the kernel's business, and no fault of the emulator.
#include <atomic>
#include <cstring>
#include <type_traits>

#include "emulator/ptx/machine.hpp"
#include "emulator/ptx/operations.hpp"

namespace medusa::emulator::ptx {
namespace {

u64 mix(u64 digest, u64 word) { return (std::rotl(digest, 23) ^ word) * 0x9e3779b97f4a7c15 + 1; }

// A 32-bit address wraps.
u64 address_in(const warp& w, value base, u64 offset, unsigned lane) {
  return extend(w.read(base, lane) + offset, base.as);
}

template <class Address, unsigned Size>
constexpr std::array<Address, warp_size> lane_steps = [] {
  std::array<Address, warp_size> steps{};
  for (unsigned lane = 0; lane < warp_size; ++lane) steps[lane] = Address{lane} * Size;
  return steps;
}();

// Where the lanes of one load or store go in the host's memory.
struct access {
  enum class pattern : u8 { uniform, contiguous, scattered };
  pattern shape = pattern::scattered;
  std::byte* first = nullptr;
  alignas(64) std::uintptr_t hosts[warp_size];  // if scattered; an idle lane repeats an active one

  [[nodiscard]] void* host(unsigned lane, std::size_t size) const {
    if (shape == pattern::scattered) return reinterpret_cast<void*>(hosts[lane]);
    return shape == pattern::contiguous ? first + lane * size : first;
  }
};

// The address comes last, or before a member mask.
value address_operand(const instruction& step) {
  return step.operands[step.count - (step.control == flow::warp_sync ? 2 : 1)];
}

[[gnu::noinline]] void locate_each(const instruction& step, warp& w, u32 lanes, unsigned size, bool writes,
                                   access& out) {
  for_each_lane(lanes, [&](unsigned lane) {
    const u64 address = address_in(w, address_operand(step), step.offset, lane);
    out.hosts[lane] = reinterpret_cast<std::uintptr_t>(
        w.owner->locate(step, w, lane, step.mode.where, address, size, writes));
  });
  for_each_lane(~lanes, [&](unsigned lane) { out.hosts[lane] = out.hosts[first_lane(lanes)]; });
}

// Checks all lanes at once if they lie in one window, as they nearly always do.
template <class Address, unsigned Size>
bool locate_together(const instruction& step, warp& w, u32 lanes, bool writes, access& out) {
  const Address* const bases = w.lanes_of<Address>(address_operand(step));
  const auto offset = static_cast<Address>(step.offset);
  const Address lead = bases[first_lane(lanes)];
  const u64 address = static_cast<Address>(lead + offset);
  const window found = w.owner->find_window(w, step.mode.where, address);
  const u64 last = found.size - Size;
  const u64 start = address - found.begin;
  if (found.size < Size || start > last || address % Size != 0 || (writes && !found.writable)) return false;

  // A poll reads each lane's elements in one piece, because one may be the flag for another.
  if (found.lane_stride == 0 && !step.mode.polls) {
    Address differs = 0;
    Address strays = 0;
#pragma omp simd reduction(| : differs, strays)
    for (unsigned lane = 0; lane < warp_size; ++lane) {
      differs |= bases[lane] ^ lead;
      strays |= (bases[lane] - lead) ^ lane_steps<Address, Size>[lane];
    }
    out.first = found.host + start;
    if (differs == 0 || (strays == 0 && lanes == all_lanes && start + (warp_size - 1) * Size <= last)) {
      out.shape = differs == 0 ? access::pattern::uniform : access::pattern::contiguous;
      return true;
    }
  }
  u64 wrong = 0;
  const auto host = reinterpret_cast<std::uintptr_t>(found.host);
#pragma omp simd reduction(| : wrong)
  for (unsigned lane = 0; lane < warp_size; ++lane) {
    const Address base = bases[lane];
    const u64 own = static_cast<Address>(((lanes & lane_bits[lane]) != 0 ? base : lead) + offset);
    const u64 within = own - found.begin;
    wrong |= own % Size | (within | (last - within)) >> 63;
    out.hosts[lane] = host + within;
  }
  if (found.lane_stride != 0) {
    for (unsigned lane = 0; lane < warp_size; ++lane) out.hosts[lane] += lane * found.lane_stride;
  }
  return wrong == 0;
}

template <unsigned Size>
bool locate_at_once(const instruction& step, warp& w, u32 lanes, bool writes, access& out) {
  return address_operand(step).held == storage::wide
             ? locate_together<u64, Size>(step, w, lanes, writes, out)
             : locate_together<u32, Size>(step, w, lanes, writes, out);
}

template <unsigned Size>
void locate(const instruction& step, warp& w, u32 lanes, bool writes, access& out) {
  if (!locate_at_once<Size>(step, w, lanes, writes, out)) locate_each(step, w, lanes, Size, writes, out);
}

[[gnu::noinline]] void note_polled_load(const instruction& step, warp& w, u32 lanes) {
  u64 digest = 0;
  for_each_lane(lanes, [&](unsigned lane) {
    for (unsigned i = 0; i < step.count; ++i) digest = mix(digest, w.read(step.operands[i], lane));
  });
  w.note_poll(mix(digest, step.offset));
}

template <class Element>
using register_for = std::conditional_t<sizeof(Element) == 8, u64, u32>;

template <class Element, unsigned Count>
struct load {
  using held = register_for<Element>;

  static void run(const instruction& step, warp& w, u32 lanes) {
    access from;
    locate<sizeof(Element) * Count>(step, w, lanes, false, from);
    alignas(64) held spare[Count][warp_size];
    held* results[Count];
    for (unsigned i = 0; i < Count; ++i)
      results[i] = lanes == all_lanes ? w.lanes_of<held>(step.operands[i]) : spare[i];

    if (from.shape == access::pattern::uniform) {
      Element elements[Count];
      std::memcpy(elements, from.first, sizeof elements);
      for (unsigned i = 0; i < Count; ++i) {
#pragma omp simd
        for (unsigned lane = 0; lane < warp_size; ++lane) results[i][lane] = elements[i];
      }
    } else {
      alignas(64) Element gathered[warp_size * Count];
      const Element* elements = gathered;
      if (from.shape == access::pattern::scattered) {
        for (unsigned lane = 0; lane < warp_size; ++lane) {
          std::memcpy(gathered + lane * Count, reinterpret_cast<const void*>(from.hosts[lane]),
                      sizeof(Element) * Count);
        }
      } else {
        elements = reinterpret_cast<const Element*>(from.first);
      }
#pragma omp simd
      for (std::size_t lane = 0; lane < warp_size; ++lane) {
        results[0][lane] = elements[lane * Count];
        if constexpr (Count > 1) results[1][lane] = elements[lane * Count + 1];
        if constexpr (Count > 2) results[2][lane] = elements[lane * Count + 2];
        if constexpr (Count > 2) results[3][lane] = elements[lane * Count + 3];
        for (unsigned i = 4; i < Count; ++i) results[i][lane] = elements[lane * Count + i];
      }
    }
    if (lanes != all_lanes) {
      for (unsigned i = 0; i < Count; ++i) blend(w.lanes_of<held>(step.operands[i]), spare[i], lanes);
    }
    if (step.mode.polls) note_polled_load(step, w, lanes);
  }
};

template <class Element, unsigned Count>
struct store {
  using held = register_for<Element>;

  static void run(const instruction& step, warp& w, u32 lanes) {
    access to;
    if (!locate_at_once<sizeof(Element) * Count>(step, w, lanes, true, to)) {
      lanes &= ~store_to_multicast(step, w, lanes);
      if (lanes == 0) return;
      locate_each(step, w, lanes, sizeof(Element) * Count, true, to);
    }
    const held* inputs[Count];
    for (unsigned i = 0; i < Count; ++i) inputs[i] = w.lanes_of<held>(step.operands[i]);
    if (Count == 1 && to.shape == access::pattern::contiguous) {
      auto* const elements = reinterpret_cast<Element*>(to.first);
#pragma omp simd
      for (unsigned lane = 0; lane < warp_size; ++lane)
        elements[lane] = static_cast<Element>(inputs[0][lane]);
      return;
    }
    for_each_lane(lanes, [&](unsigned lane) {
      Element elements[Count];
      for (unsigned i = 0; i < Count; ++i) elements[i] = static_cast<Element>(inputs[i][lane]);
      std::memcpy(to.host(lane, sizeof elements), elements, sizeof elements);
    });
  }
};

// Lanes 8i to 8i + 7 point at the rows of matrix i, and its register holds those rows in order.
template <bool Writes>
struct move_matrices {
  static void run(const instruction& step, warp& w, u32 lanes) {
    constexpr unsigned row_bytes = 16;
    w.require_all(step, lanes);
    const unsigned rows = 8 * (step.count - 2U);
    access at;
    locate<row_bytes>(step, w, static_cast<u32>(low_bits(rows)), Writes, at);
    for (unsigned row = 0; row < rows; ++row) {
      std::byte* const held =
          w.lanes_of<std::byte>(step.operands[row / 8]) + std::size_t{row % 8} * row_bytes;
      void* const host = at.host(row, row_bytes);
      std::memcpy(Writes ? host : held, Writes ? held : host, row_bytes);
    }
  }
};

template <template <class, unsigned> class Operation, class Element>
handler find_by_count(unsigned count, vector_level level) {
  if (count == 1) return compiled_for<Operation<Element, 1>>(level);
  return count == 2 ? compiled_for<Operation<Element, 2>>(level) : compiled_for<Operation<Element, 4>>(level);
}

template <template <class, unsigned> class Operation>
handler find_by_size(unsigned element_bytes, unsigned count, vector_level level) {
  switch (element_bytes) {
    case 1: return find_by_count<Operation, u8>(count, level);
    case 2: return find_by_count<Operation, u16>(count, level);
    case 4:
      return count == 8 ? compiled_for<Operation<u32, 8>>(level)
                        : find_by_count<Operation, u32>(count, level);
    default: return find_by_count<Operation, u64>(count, level);
  }
}

// `inputs[0]` is left holding the old value.
template <class Word>
void update_atomically(std::byte* host, const instruction& step, u64* inputs) {
  auto* const word = reinterpret_cast<Word*>(host);
  Word old = __atomic_load_n(word, __ATOMIC_RELAXED);
  Word updated = 0;
  do {
    inputs[0] = extend(old, step.mode.as);
    updated = static_cast<Word>(step.scalar(step.mode, inputs));
  } while (!__atomic_compare_exchange_n(word, &old, updated, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
}

}  // namespace

handler find_load(unsigned element_bytes, unsigned count, vector_level level) {
  return find_by_size<load>(element_bytes, count, level);
}

handler find_store(unsigned element_bytes, unsigned count, vector_level level) {
  return find_by_size<store>(element_bytes, count, level);
}

handler find_matrix_load(vector_level level) { return compiled_for<move_matrices<false>>(level); }
handler find_matrix_store(vector_level level) { return compiled_for<move_matrices<true>>(level); }

void run_atomic(const instruction& step, warp& w, u32 lanes) {
  const unsigned size = bytes_of(step.mode.as);
  u64 digest = 0;
  for (const unsigned lane : w.owner->lane_order) {
    if ((lanes & lane_bits[lane]) == 0) continue;
    const u64 address = address_in(w, step.operands[step.outputs], step.offset, lane);
    if (step.mode.where == space::generic && address >> window_shift == static_cast<u8>(space::local)) {
      w.owner->fail(fault_kind::illegal_address, step, w, lane, "an atomic operation on local memory");
    }
    std::byte* const host =
        w.owner->locate(step, w, lane, step.mode.where, address, size * step.mode.variant, true);
    u64 inputs[3] = {};
    for (unsigned i = step.outputs + 1; i < step.count; ++i)
      inputs[i - step.outputs] = w.read(step.operands[i], lane);
    if (size == 2) update_atomically<u16>(host, step, inputs);
    if (size == 4) update_atomically<u32>(host, step, inputs);
    if (size == 8) update_atomically<u64>(host, step, inputs);
    if (step.outputs != 0) w.write(step.operands[0], lane, inputs[0]);
    digest = mix(mix(digest, address), inputs[0]);
  }
  if (step.outputs != 0) w.note_poll(digest);
}

// The operands are each address and its offset, then how many bytes come from the source.
void run_async_copy(const instruction& step, warp& w, u32 lanes) {
  const unsigned size = step.mode.variant;
  for_each_lane(lanes, [&](unsigned lane) {
    const auto address = [&](unsigned i) {
      return address_in(w, step.operands[i], w.read(step.operands[i + 1], lane), lane);
    };
    const u64 present = w.read(step.operands[4], lane);
    if (present > size) w.owner->fail(fault_kind::trap, step, w, lane, "cp.async reads more than it writes");
    if (present != 0 && address(2) % size != 0) {
      static_cast<void>(w.owner->locate(step, w, lane, space::global, address(2), size, false));
    }
    std::byte* const to = w.owner->locate(step, w, lane, space::shared, address(0), size, true);
    if (present == size) {
      const std::byte* const from = w.owner->locate(step, w, lane, space::global, address(2), size, false);
      for (unsigned i = 0; i < size; i += 4) std::memcpy(to + i, from + i, 4);
      return;
    }
    for (unsigned i = 0; i < size; ++i) {
      to[i] = i < present ? *w.owner->locate(step, w, lane, space::global, address(2) + i, 1, false)
                          : std::byte{};
    }
  });
}

void run_fence(const instruction&, warp&, u32) { std::atomic_thread_fence(std::memory_order_seq_cst); }

}  // namespace medusa::emulator::ptx
