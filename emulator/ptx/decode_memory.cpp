// Loads, stores, atomics, fences and address conversions.
#include <utility>

#include "emulator/ptx/decoder.hpp"
#include "emulator/ptx/machine.hpp"
#include "emulator/ptx/numbers.hpp"
#include "emulator/ptx/operations.hpp"

namespace medusa::emulator::ptx {
namespace {

using m = const modifiers&;
using in = const u64*;
using fit = decoder::fit;

constexpr std::string_view scopes = "cta cluster gpu sys";

// On x86 every load acquires and every store releases.
#if defined(__x86_64__)
constexpr bool needs_fences = false;
#else
constexpr bool needs_fences = true;
#endif

space take_space(decoder& d) {
  constexpr space spaces[] = {space::global, space::constant, space::shared, space::shared,
                              space::local,  space::param,    space::param,  space::param};
  const auto index = d.take_any("global const shared shared::cta local param param::entry param::func");
  return index ? spaces[*index] : space::generic;
}

// Hints to a cache change no result. One of them comes with an operand.
void take_cache_hints(decoder& d) {
  d.take_any("L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last L1::no_allocate");
  d.take_any("L2::evict_normal L2::evict_first L2::evict_last");
  d.take_any("L2::64B L2::128B L2::256B");
}

void take_cache_policy(decoder& d, std::size_t index) {
  if (d.take("L2::cache_hint")) d.input(index, type::b64);
}

// Takes what ld and st have in common, and returns the number of elements.
unsigned take_access(decoder& d) {
  d.mode.where = take_space(d);
  d.mode.as = d.take_type("b8 b16 b32 b64 u8 u16 u32 u64 s8 s16 s32 s64 f32 f64");
  take_cache_hints(d);
  take_cache_policy(d, 2);
  d.take("mmio");
  const auto width = d.take_any(bits_of(d.mode.as) == 32 ? "v2 v4 v8" : "v2 v4");
  return width ? 2U << *width : 1;
}

void decode_load(decoder& d) {
  const unsigned count = take_access(d);
  const type t = d.mode.as;
  const bool acquires = d.take("acquire");
  const bool ordered = acquires || d.take("relaxed");
  if (ordered) d.take_one(scopes);
  d.mode.polls = ordered || d.take_any("volatile cv cg");
  if (!d.mode.polls) d.take("weak");
  d.take_any("ca cs lu");
  if (d.mode.where == space::global) d.take("nc");
  const decoder::address from = d.address_at(1, d.mode.where);

  // A load fills registers of its own width with zeros above. Anything else takes a second step.
  std::vector<value> results;
  std::vector<value> loaded;
  for (const operand& element : d.elements_at(0, count)) {
    const value result = results.emplace_back(d.output(element, t, fit::or_wider));
    const bool direct = result.held == storage_of(t) && (!is_signed(t) || bits_of(t) >= 32);
    loaded.push_back(direct ? result : d.temporary(t));
  }
  d.emit(find_load(bytes_of(t), count, d.level), loaded, {from.base}).offset = from.offset;
  for (unsigned i = 0; i < count; ++i) {
    if (loaded[i].at == results[i].at) continue;
    d.copy({results[i].at, results[i].held, results[i].held == storage::wide ? type::b64 : type::b32},
           loaded[i]);
  }
  if (acquires && needs_fences) d.emit(run_fence, {}, {});
}

void decode_store(decoder& d) {
  const unsigned count = take_access(d);
  const type t = d.mode.as;
  if (d.mode.where == space::constant) d.invalid("constant memory is read-only");
  const bool releases = d.take("release");
  if (releases || d.take("relaxed")) {
    d.take_one(scopes);
  } else {
    d.take_any("weak volatile");
  }
  d.take_any("wb cg cs wt");
  const decoder::address to = d.address_at(0, d.mode.where);
  std::vector<value> inputs;
  for (const operand& element : d.elements_at(1, count)) {
    const value given = d.input(element, t, fit::or_wider);
    inputs.push_back(given.held == storage_of(t) ? given : d.temporary(t));
    if (given.held != storage_of(t)) d.copy(inputs.back(), given);
  }
  inputs.push_back(to.base);
  if (releases && needs_fences) d.emit(run_fence, {}, {});
  d.emit(find_store(bytes_of(t), count, d.level), {}, inputs).offset = to.offset;
}

u64 atomic_add(m mode, in inputs) {
  if (!is_float(mode.as)) return inputs[0] + inputs[1];
  return for_each_element(mode, inputs, [&](type format, in x) {
    return from_double(to_double(x[0], format, mode.flush) + to_double(x[1], format, mode.flush), format,
                       mode);
  });
}

bool below(m mode, in x) {
  return is_signed(mode.as) ? static_cast<s64>(x[0]) < static_cast<s64>(x[1]) : x[0] < x[1];
}

struct atomic_operation {
  std::string_view types;
  scalar_function update;  // of the old value and the instruction's inputs
};

constexpr std::string_view atomic_names = "cas exch add and or xor inc dec min max";
constexpr atomic_operation atomic_operations[] = {
    {"b16 b32 b64", [](m, in x) { return x[0] == x[1] ? x[2] : x[0]; }},
    {"b32 b64", [](m, in x) { return x[1]; }},
    {"u32 s32 u64 f32 f64 f16 bf16 f16x2 bf16x2", atomic_add},
    {"b32 b64", [](m, in x) { return x[0] & x[1]; }},
    {"b32 b64", [](m, in x) { return x[0] | x[1]; }},
    {"b32 b64", [](m, in x) { return x[0] ^ x[1]; }},
    {"u32", [](m, in x) { return x[0] >= x[1] ? 0 : x[0] + 1; }},
    {"u32", [](m, in x) { return x[0] == 0 || x[0] > x[1] ? x[1] : x[0] - 1; }},
    {"u32 s32 u64 s64", [](m mode, in x) { return below(mode, x) ? x[0] : x[1]; }},
    {"u32 s32 u64 s64", [](m mode, in x) { return below(mode, x) ? x[1] : x[0]; }},
};

void decode_atomic(decoder& d) {
  modifiers& mode = d.mode;
  const bool returns = d.name() == "atom";
  d.take_any("relaxed acquire release acq_rel");  // every atomic is sequentially consistent here
  d.take_any(scopes);
  mode.where = take_space(d);
  if (!returns && mode.where == space::global) d.take("async");  // it is done at once
  const u8 index = d.take_one(atomic_names);
  mode.as = d.take_type(atomic_operations[index].types);
  if (is_float(mode.as) && bits_of(element_of(mode.as)) == 16) d.take_one("noftz");
  const auto width = is_float(mode.as) ? d.take_any("v2 v4 v8") : std::nullopt;
  const unsigned count = width ? 2U << *width : 1;
  if (mode.where > space::shared || mode.where == space::constant) d.unsupported();
  mode.flush = mode.as == type::f32 && mode.where != space::shared;
  if (is_float(mode.as) || index == 0) d.note_atomic_rounding();
  const std::size_t first = returns ? 1 : 0;
  const decoder::address target = d.address_at(first, mode.where);
  take_cache_policy(d, first + (index == 0 ? 3 : 2));

  // A vector is atomic only element by element. Its results may be among its inputs, so they wait.
  std::vector<value> olds;
  for (unsigned i = 0; i < count; ++i) {
    std::vector<value> inputs{target.base, d.input(d.elements_at(first + 1, count)[i], mode.as)};
    if (index == 0) inputs.push_back(d.input(first + 2, mode.as));
    std::vector<value> outputs;
    if (returns) outputs.push_back(olds.emplace_back(d.temporary(mode.as)));
    mode.variant = static_cast<u8>(i == 0 ? count : 1);
    instruction& made = d.emit(run_atomic, outputs, inputs);
    made.offset = target.offset + u64{i} * bytes_of(mode.as);
    made.scalar = atomic_operations[index].update;
  }
  for (unsigned i = 0; i < olds.size(); ++i) d.copy(d.output(d.elements_at(0, count)[i], mode.as), olds[i]);
}

// A policy is only ever a hint, so any value will do.
void decode_cache_policy(decoder& d) {
  d.take_one("fractional");
  d.take_one("L2::evict_last L2::evict_normal L2::evict_first L2::evict_unchanged");
  d.take_any("L2::evict_first L2::evict_unchanged");
  if (d.operand_count() > 1) d.input(1, type::f32);
  d.copy(d.output(0, d.take_type("b64")), d.literal(0, type::b64));
}

void decode_cvta(decoder& d) {
  const bool to_space = d.take("to");
  const space where = take_space(d);
  if (where == space::generic) d.unsupported();
  const type t = d.take_type("u64");
  const u64 base = window_base(where);
  if (base == 0) return d.copy(d.output(0, t), d.input(1, t));
  d.compute("add.s64", [](m, in x) { return x[0] + x[1]; }, d.output(0, t),
            {d.input(1, t), d.literal(to_space ? -base : base, t)});
}

space space_of(const block& owner, u64 address) {
  for (const space where : {space::shared, space::local, space::param}) {
    if (address >> window_shift == static_cast<u8>(where)) return where;
  }
  for (const auto& [variable, size] : owner.kernel.constant_variables) {
    if (address - owner.work.variable_addresses[variable] < size) return space::constant;
  }
  return space::global;
}

void run_space_test(const instruction& step, warp& w, u32 lanes) {
  for_each_lane(lanes, [&](unsigned lane) {
    const space found = space_of(*w.owner, w.read(step.operands[1], lane));
    const bool within_global = step.mode.where == space::global && found == space::param;
    w.write(step.operands[0], lane, found == step.mode.where || within_global ? 1 : 0);
  });
}

// The copy is done at once, so there is never anything to wait for.
void decode_async_copy(decoder& d) {
  d.take_one("async");
  if (d.take_any("commit_group wait_all")) return;
  if (d.take("wait_group")) {
    d.input(0, type::u32);
    return;
  }
  const bool only_16 = d.take_one("ca cg") == 1;
  d.take_one("shared shared::cta");
  d.take_one("global");
  take_cache_hints(d);
  const bool has_policy = d.take("L2::cache_hint");
  if (has_policy) d.input(d.operand_count() - 1, type::b64);
  space to_space = space::shared;
  space from_space = space::global;
  const decoder::address to = d.address_at(0, to_space);
  const decoder::address from = d.address_at(1, from_space);
  const u64 size = d.at(2).bits;
  if (size != 16 && (only_16 || (size != 4 && size != 8))) d.invalid("the size is not allowed");
  value present = d.literal(size, type::u32);
  if (d.operand_count() > (has_policy ? 4U : 3U)) {
    if (d.is_predicate(d.at(3))) {
      const value all = std::exchange(present, d.temporary(type::u32));
      d.compute([](m, in x) { return x[0] != 0 ? 0 : x[1]; }, present, {d.input(3, type::pred), all});
    } else {
      present = d.input(3, type::u32);
    }
  }
  d.mode.variant = static_cast<u8>(size);
  d.emit(run_async_copy, {},
         {to.base, d.literal(to.offset, type::u64), from.base, d.literal(from.offset, type::u64), present});
}

}  // namespace

bool decode_memory(decoder& d) {
  const std::string_view name = d.name();
  if (name == "ld" || name == "ldu") {
    decode_load(d);
  } else if (name == "st") {
    decode_store(d);
  } else if (name == "atom" || name == "red") {
    decode_atomic(d);
  } else if (name == "createpolicy") {
    decode_cache_policy(d);
  } else if (name == "cvta") {
    decode_cvta(d);
  } else if (name == "isspacep") {
    d.mode.where = take_space(d);
    if (d.mode.where == space::generic) d.unsupported();
    d.emit(run_space_test, {d.output(0, type::pred)}, {d.input(1, type::u64)});
  } else if (name == "membar" || name == "fence") {
    if (name == "fence") d.take_any("sc acq_rel acquire release");
    d.take_one(name == "fence" ? scopes : "cta gl sys");
    d.emit(run_fence, {}, {});
  } else if (name == "cp") {
    decode_async_copy(d);
  } else if (name == "prefetch" || name == "prefetchu") {
    space where = take_space(d);
    d.take_one("L1 L2 L2::evict_last L2::evict_normal");
    d.address_at(0, where);
  } else {
    return false;
  }
  return true;
}

}  // namespace medusa::emulator::ptx
