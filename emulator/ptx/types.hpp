// PTX's fundamental types and state spaces.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace medusa::emulator::ptx {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s16 = std::int16_t;
using s32 = std::int32_t;
using s64 = std::int64_t;

// clang-format off
enum class type : u8 {
  pred, b8, b16, b32, b64, u8, u16, u32, u64, s8, s16, s32, s64,
  f16, bf16, f32, f64, tf32, e4m3, e5m2, f16x2, bf16x2, e4m3x2, e5m2x2,
};

struct type_description {
  std::string_view name;
  unsigned bits;
};

inline constexpr std::array<type_description, 24> types{{
  {"pred", 1}, {"b8", 8}, {"b16", 16}, {"b32", 32}, {"b64", 64},
  {"u8", 8}, {"u16", 16}, {"u32", 32}, {"u64", 64}, {"s8", 8}, {"s16", 16}, {"s32", 32}, {"s64", 64},
  {"f16", 16}, {"bf16", 16}, {"f32", 32}, {"f64", 64}, {"tf32", 32}, {"e4m3", 8}, {"e5m2", 8},
  {"f16x2", 32}, {"bf16x2", 32}, {"e4m3x2", 16}, {"e5m2x2", 16},
}};
// clang-format on

constexpr unsigned bits_of(type t) { return types[static_cast<std::size_t>(t)].bits; }
constexpr unsigned bytes_of(type t) { return bits_of(t) / 8; }
constexpr std::string_view name_of(type t) { return types[static_cast<std::size_t>(t)].name; }
constexpr bool is_signed(type t) { return t >= type::s8 && t <= type::s64; }
constexpr bool is_float(type t) { return t >= type::f16; }
constexpr bool is_pair(type t) { return t >= type::f16x2; }

constexpr type element_of(type t) {
  switch (t) {
    case type::f16x2: return type::f16;
    case type::bf16x2: return type::bf16;
    case type::e4m3x2: return type::e4m3;
    case type::e5m2x2: return type::e5m2;
    default: return t;
  }
}

constexpr std::optional<type> type_named(std::string_view name) {
  for (std::size_t i = 0; i < types.size(); ++i) {
    if (types[i].name == name) return static_cast<type>(i);
  }
  return std::nullopt;
}

constexpr u64 low_bits(unsigned count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }

// The low bits that `t` has, extended to 64 by its sign or with zeros.
constexpr u64 extend(u64 value, type t) {
  const unsigned spare = 64 - bits_of(t);
  return is_signed(t) ? static_cast<u64>(static_cast<s64>(value << spare) >> spare) : value << spare >> spare;
}

constexpr u64 round_up(u64 value, u64 multiple) { return (value + multiple - 1) / multiple * multiple; }

enum class space : u8 { generic, global, constant, shared, local, param, reg };

}  // namespace medusa::emulator::ptx
