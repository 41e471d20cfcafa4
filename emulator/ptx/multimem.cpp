// The instructions that use multicast addresses, each of which stands for one copy of the memory on every
// device of a team. Like memory_operations.cpp, this file is compiled without ThreadSanitizer.
#include <fmt/core.h>

#include <atomic>
#include <cstring>

#include "emulator/ptx/decoder.hpp"
#include "emulator/ptx/machine.hpp"
#include "emulator/ptx/numbers.hpp"
#include "emulator/ptx/operations.hpp"

namespace medusa::emulator::ptx {
namespace {

constexpr std::string_view reduction_names = "add min max and or xor";
enum class reduction : u8 { add, min, max, bitwise_and, bitwise_or, bitwise_xor };

// In all of these instructions, the operands are the elements and then the address.
unsigned element_count(const instruction& step) { return step.count - 1U; }

u64 address_of(const instruction& step, const warp& w, unsigned lane) {
  return w.read(step.operands[element_count(step)], lane) + step.offset;
}

// Returns where each copy of a lane's elements lies in the host's memory. Throws fault.
std::vector<std::byte*> copies_for(const instruction& step, const warp& w, unsigned lane, bool writes) {
  const u64 address = address_of(step, w, lane);
  const unsigned size = element_count(step) * bytes_of(step.mode.as);
  const auto refuse = [&](fault_kind kind, std::string_view why) {
    w.owner->fail(kind, step, w, lane,
                  fmt::format("{}-byte multicast access at {:#x}, {}", size, address, why));
  };
  const global_memory* memory = w.owner->work.memory;
  std::vector<std::byte*> copies;
  if (memory != nullptr) copies = memory->find_copies(address, size, writes);
  if (copies.empty()) {
    refuse(fault_kind::illegal_address,
           "which is not a multicast address that this device may use and that every device has bound");
  }
  if (address % size != 0) refuse(fault_kind::misaligned_address, "which is misaligned");
  return copies;
}

u64 read_element(const std::byte* host, type t) {
  u64 bits = 0;
  std::memcpy(&bits, host, bytes_of(t));
  return extend(bits, t);
}

double reduce_floats(reduction operation, double a, double b) {
  return operation == reduction::add ? a + b : float_extreme(a, b, operation == reduction::max);
}

u64 reduce_integers(reduction operation, type t, u64 a, u64 b) {
  const bool is_below = is_signed(t) ? static_cast<s64>(a) < static_cast<s64>(b) : a < b;
  switch (operation) {
    case reduction::add: return a + b;
    case reduction::min: return is_below ? a : b;
    case reduction::max: return is_below ? b : a;
    case reduction::bitwise_and: return a & b;
    case reduction::bitwise_or: return a | b;
    default: return a ^ b;
  }
}

// Each step of a floating-point reduction rounds to `mode.from`. The PTX manual gives no order, and this
// takes that of the devices.
u64 reduce(const modifiers& mode, std::span<const u64> values) {
  const auto operation = static_cast<reduction>(mode.variant);
  if (!is_float(mode.as)) {
    u64 result = values.front();
    for (const u64 next : values.subspan(1)) result = reduce_integers(operation, mode.as, result, next);
    return result;
  }
  const type element = element_of(mode.as);
  u64 result = 0;
  for (unsigned shift = 0; shift < bits_of(mode.as); shift += bits_of(element)) {
    const auto part = [&](u64 bits) { return to_double(extend(bits >> shift, element), element); };
    double total = part(values.front());
    for (const u64 next : values.subspan(1))
      total = to_double(from_double(reduce_floats(operation, total, part(next)), mode.from, mode), mode.from);
    result |= extend(from_double(total, element, mode), element) << shift;
  }
  return result;
}

void run_load_reduce(const instruction& step, warp& w, u32 lanes) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  u64 digest = 0;
  for_each_lane(lanes, [&](unsigned lane) {
    const std::vector<std::byte*> copies = copies_for(step, w, lane, false);
    digest = digest * 31 + address_of(step, w, lane);
    std::vector<u64> values(copies.size());
    for (unsigned i = 0; i < element_count(step); ++i) {
      for (std::size_t copy = 0; copy < copies.size(); ++copy)
        values[copy] = read_element(copies[copy] + std::size_t{i} * bytes_of(step.mode.as), step.mode.as);
      const u64 result = reduce(step.mode, values);
      w.write(step.operands[i], lane, result);
      digest = digest * 31 + result;
    }
  });
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (step.mode.polls) w.note_poll(digest);
}

void run_store(const instruction& step, warp& w, u32 lanes) {
  const std::size_t size = bytes_of(step.mode.as);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for_each_lane(lanes, [&](unsigned lane) {
    std::array<std::byte, 32> bytes{};
    for (unsigned i = 0; i < element_count(step); ++i) {
      const u64 element = w.read(step.operands[i], lane);
      std::memcpy(bytes.data() + i * size, &element, size);
    }
    for (std::byte* copy : copies_for(step, w, lane, true))
      std::memcpy(copy, bytes.data(), element_count(step) * size);
  });
}

template <class Word>
void reduce_into(std::byte* host, const modifiers& mode, u64 given) {
  const std::atomic_ref word(*reinterpret_cast<Word*>(host));
  Word old = word.load();
  while (!word.compare_exchange_weak(old, static_cast<Word>(reduce(mode, {{extend(old, mode.as), given}})))) {
  }
}

void run_reduction(const instruction& step, warp& w, u32 lanes) {
  const std::size_t size = bytes_of(step.mode.as);
  const auto update = size == 2 ? reduce_into<u16> : size == 4 ? reduce_into<u32> : reduce_into<u64>;
  for_each_lane(lanes, [&](unsigned lane) {
    for (std::byte* copy : copies_for(step, w, lane, true)) {
      for (unsigned i = 0; i < element_count(step); ++i)
        update(copy + i * size, step.mode, w.read(step.operands[i], lane));
    }
  });
}

// Takes the type and the vector's width, and returns the number of elements.
unsigned take_elements(decoder& d) {
  d.mode.as = d.take_type("b32 b64 u32 u64 s32 s64 f16 f16x2 bf16 bf16x2 f32 f64");
  const auto width = is_float(d.mode.as) && d.mode.as != type::f64 ? d.take_any("v2 v4 v8") : std::nullopt;
  const unsigned count = width ? 2U << *width : 1;
  const unsigned bits = count * bits_of(d.mode.as);
  if (bits < 32 || bits > 128) d.invalid("the access must have 32, 64 or 128 bits");
  return count;
}

void take_reduction(decoder& d, bool loads) {
  modifiers& mode = d.mode;
  mode.variant = d.take_one(reduction_names);
  const auto operation = static_cast<reduction>(mode.variant);
  const bool is_half = is_float(mode.as) && bits_of(element_of(mode.as)) == 16;
  const bool is_bits = mode.as == type::b32 || mode.as == type::b64;
  const bool is_allowed = operation == reduction::add           ? !is_bits && mode.as != type::s64
                          : operation >= reduction::bitwise_and ? is_bits
                          : is_float(mode.as)                   ? is_half && loads
                                                                : !is_bits;
  if (!is_allowed) d.invalid("the reduction does not take this type");
  const bool is_wider = loads && is_half && operation == reduction::add && d.take("acc::f32");
  mode.from = is_wider ? type::f32 : element_of(mode.as);
}

}  // namespace

bool decode_multimem(decoder& d) {
  if (d.name() != "multimem") return false;
  const u8 which = d.take_one("ld_reduce st red");
  const bool loads = which == 0;
  const bool reduces_in_memory = which == 2;
  d.mode.polls = d.take_any(loads ? "relaxed acquire" : "relaxed release").has_value();
  if (d.mode.polls || reduces_in_memory) {
    d.take_any("cta cluster gpu sys");
  } else {
    d.take("weak");
  }
  d.mode.where = d.take("global") ? space::global : space::generic;
  const unsigned count = take_elements(d);
  if (loads || reduces_in_memory) take_reduction(d, loads);
  if (reduces_in_memory && is_float(d.mode.as)) d.note_atomic_rounding();

  const decoder::address at = d.address_at(loads ? 1 : 0, d.mode.where);
  std::vector<value> elements;
  for (const operand& element : d.elements_at(loads ? 0 : 1, count))
    elements.push_back(loads ? d.output(element, d.mode.as) : d.input(element, d.mode.as));
  if (loads) {
    // A result's register may also hold the address, which each lane reads before it writes its results.
    d.emit(run_load_reduce, elements, {at.base}).offset = at.offset;
  } else {
    elements.push_back(at.base);
    d.emit(reduces_in_memory ? run_reduction : run_store, {}, elements).offset = at.offset;
  }
  return true;
}

u32 store_to_multicast(const instruction& step, warp& w, u32 lanes) {
  const global_memory* memory = w.owner->work.memory;
  if (memory == nullptr || step.mode.where > space::global || !memory->multicasts_plain_stores()) return 0;
  u32 multicast = 0;
  for_each_lane(lanes, [&](unsigned lane) {
    if (!memory->find_copies(address_of(step, w, lane), 1, true).empty()) multicast |= lane_bits[lane];
  });
  run_store(step, w, multicast);
  return multicast;
}

}  // namespace medusa::emulator::ptx
