// Tensor-core instructions. A warp's registers hold a matrix between them: in each 8-row piece,
// lanes 4r to 4r + 3 have row r.
#include <cmath>
#include <cstring>

#include "emulator/ptx/decoder.hpp"
#include "emulator/ptx/machine.hpp"
#include "emulator/ptx/numbers.hpp"
#include "emulator/ptx/operations.hpp"

namespace medusa::emulator::ptx {
namespace {

template <type Format>
float element_at(u32 word, unsigned index) {
  if constexpr (Format == type::tf32) return std::bit_cast<float>(word & 0xffffe000);
  if constexpr (Format == type::e5m2) return from_half((word >> (8 * index) & 0xff) << 8);
  if constexpr (Format == type::e4m3) {  // it is a half with a smaller bias and no infinity
    const u32 byte = word >> (8 * index);
    return (byte & 0x7f) == 0x7f ? NAN : 256 * from_half((byte & 0x80) << 8 | (byte & 0x7f) << 7);
  }
  const u32 half = word >> (16 * index);
  return Format == type::f16 ? from_half(half) : std::bit_cast<float>(half << 16);
}

// D = A B + C for 16 rows and 8 columns, summed in f32. The operands are four of D, four of C, and
// then for each piece of the inner dimension A's upper rows, A's lower rows and B's columns.
template <type Format>
struct multiply {
  static constexpr unsigned per_word = 32 / bits_of(Format);
  using row = float __attribute__((vector_size(32)));  // the even columns, then the odd ones
  static constexpr std::size_t half_row = sizeof(row) / 2;

  static void run(const instruction& step, warp& w, u32 lanes) {
    w.require_all(step, lanes);
    const unsigned pieces = (step.count - 9U) / 3;
    const unsigned depth = pieces * per_word;
    alignas(64) float unpacked[3][2 * per_word][warp_size];
    for (unsigned i = 0; i < depth; ++i) {
      for (unsigned part = 0; part < 3; ++part) {
        const u32* const words = w.lanes_of<u32>(step.operands[8 + 3 * (i / per_word) + part]);
#pragma omp simd
        for (unsigned lane = 0; lane < warp_size; ++lane)
          unpacked[part][i][lane] = element_at<Format>(words[lane], i % per_word);
      }
    }
    row b[2 * per_word][4];
    for (unsigned i = 0; i < depth; ++i) {
      for (unsigned k = 0; k < 4; ++k) {
        const float* const first = &unpacked[2][i][k];
        b[i][k] = row{first[0], first[8], first[16], first[24], first[4], first[12], first[20], first[28]};
      }
    }
    alignas(64) float results[4][warp_size];
    for (std::size_t half = 0; half < 2; ++half) {
      const float* const even = w.lanes_of<float>(step.operands[4 + 2 * half]);
      const float* const odd = w.lanes_of<float>(step.operands[5 + 2 * half]);
      for (unsigned lane = 0; lane < warp_size; lane += 4) {
        row sum{even[lane], even[lane + 1], even[lane + 2], even[lane + 3],
                odd[lane],  odd[lane + 1],  odd[lane + 2],  odd[lane + 3]};
        for (unsigned i = 0; i < depth; ++i) {
          const float* const a = &unpacked[half][i][lane];
          sum += (a[0] * b[i][0] + a[1] * b[i][1]) + (a[2] * b[i][2] + a[3] * b[i][3]);
        }
        std::memcpy(&results[2 * half][lane], &sum, half_row);
        std::memcpy(&results[2 * half + 1][lane], reinterpret_cast<const char*>(&sum) + half_row, half_row);
      }
    }
    for (unsigned i = 0; i < 4; ++i) {
      u32* const out = w.lanes_of<u32>(step.operands[i]);
#pragma omp simd
      for (unsigned lane = 0; lane < warp_size; ++lane)
        out[lane] = std::isnan(results[i][lane]) ? 0x7fffffff : std::bit_cast<u32>(results[i][lane]);
    }
  }
};

// Transposes an 8 by 8 matrix of 16-bit elements for each output.
struct transpose {
  static void run(const instruction& step, warp& w, u32 lanes) {
    using row = u16 __attribute__((vector_size(16)));
    w.require_all(step, lanes);
    for (unsigned i = 0; i < step.outputs; ++i) {
      row rows[8];
      std::memcpy(rows, w.lanes_of<u32>(step.operands[step.outputs + i]), sizeof rows);
#pragma GCC unroll 3
      for (unsigned round = 0; round < 3; ++round) {  // each rotates an element's six index bits by one
        row mixed[8];
#pragma GCC unroll 4
        for (std::size_t r = 0; r < 4; ++r) {
          mixed[2 * r] = __builtin_shufflevector(rows[r], rows[r + 4], 0, 8, 1, 9, 2, 10, 3, 11);
          mixed[2 * r + 1] = __builtin_shufflevector(rows[r], rows[r + 4], 4, 12, 5, 13, 6, 14, 7, 15);
        }
        std::memcpy(rows, mixed, sizeof rows);
      }
      std::memcpy(w.lanes_of<u32>(step.operands[i]), rows, sizeof rows);
    }
  }
};

instruction& emit_for_warp(decoder& d, handler run, const std::vector<value>& outputs,
                           std::vector<value> inputs) {
  inputs.push_back(d.literal(all_lanes, type::b32));
  instruction& made = d.emit(run, outputs, inputs);
  made.control = flow::warp_sync;
  return made;
}

std::vector<value> inputs_at(decoder& d, std::size_t index, unsigned count, type t = type::b32) {
  std::vector<value> values;
  for (const operand& element : d.elements_at(index, count)) values.push_back(d.input(element, t));
  return values;
}

std::vector<value> outputs_at(decoder& d, std::size_t index, unsigned count) {
  std::vector<value> values;
  for (const operand& element : d.elements_at(index, count)) values.push_back(d.output(element, type::b32));
  return values;
}

std::vector<value> temporaries(decoder& d, std::size_t count) {
  std::vector<value> values(count);
  for (value& one : values) one = d.temporary(type::b32);
  return values;
}

std::vector<value> widened_halves(decoder& d, const std::vector<value>& pairs) {
  std::vector<value> values = temporaries(d, 2 * pairs.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    d.compute("",
              [](const modifiers&, const u64* x) -> u64 {
                return std::bit_cast<u32>(from_half(static_cast<u32>(x[0] >> x[1])));
              },
              values[i], {pairs[i / 2], d.literal(16 * (i % 2), type::u32)});
  }
  return values;
}

u64 narrow_to_halves(const modifiers& mode, const u64* x) {
  const auto half = [&](u64 bits) { return from_double(to_double(bits, type::f32), type::f16, mode); };
  return half(x[0]) << 16 | half(x[1]);
}

handler multiplier(const decoder& d, type format) {
  switch (format) {
    case type::f16: return compiled_for<multiply<type::f16>>(d.level);
    case type::bf16: return compiled_for<multiply<type::bf16>>(d.level);
    case type::e4m3: return compiled_for<multiply<type::e4m3>>(d.level);
    case type::e5m2: return compiled_for<multiply<type::e5m2>>(d.level);
    default: return compiled_for<multiply<type::tf32>>(d.level);
  }
}

void decode_multiply(decoder& d) {
  const auto shape = d.take_any("m16n8k4 m16n8k8 m16n8k16 m16n8k32");
  if (!shape || d.take_any("sp sp::ordered_metadata")) d.unsupported();
  d.take_one("row");
  d.take_one("col");
  const type result = d.take_type("f32 f16");
  const type format = d.take_type(result == type::f16 ? "f16 e4m3 e5m2" : "f16 bf16 tf32 e4m3 e5m2");
  d.take_type(name_of(format));
  d.take_type(name_of(result));
  const unsigned pieces = (4U << *shape) * bits_of(format) / 128;
  if (pieces != 1 && pieces != 2) d.unsupported();

  const bool halves = result == type::f16;
  const std::vector<value> a = inputs_at(d, 1, 2 * pieces);
  const std::vector<value> b = inputs_at(d, 2, pieces);
  std::vector<value> inputs = halves ? widened_halves(d, inputs_at(d, 3, 2)) : inputs_at(d, 3, 4, type::f32);
  for (std::size_t i = 0; i < pieces; ++i) inputs.insert(inputs.end(), {a[2 * i], a[2 * i + 1], b[i]});
  const std::vector<value> outputs = outputs_at(d, 0, halves ? 2 : 4);
  const std::vector<value> sums = halves ? temporaries(d, 4) : outputs;
  emit_for_warp(d, multiplier(d, format), sums, inputs);
  for (std::size_t i = 0; halves && i < 2; ++i)
    d.compute("cvt.rn.f16x2.f32", narrow_to_halves, outputs[i], {sums[2 * i + 1], sums[2 * i]});
}

void decode_transfer(decoder& d) {
  const handler transposer = compiled_for<transpose>(d.level);
  d.take_one("m8n8");
  d.take_type("b16");
  if (d.name() == "movmatrix") {
    d.take_one("trans");
    emit_for_warp(d, transposer, outputs_at(d, 0, 1), inputs_at(d, 1, 1));
    return;
  }
  const bool loads = d.name() == "ldmatrix";
  const bool transposes = d.take("trans");
  const unsigned count = 1U << d.take_one("x1 x2 x4");
  d.mode.where = d.take_any("shared shared::cta") ? space::shared : space::generic;
  const decoder::address rows = d.address_at(loads ? 1 : 0, d.mode.where);
  const std::vector<value> named = loads ? outputs_at(d, 0, count) : inputs_at(d, 1, count);
  std::vector<value> moved = transposes ? temporaries(d, count) : named;
  if (loads) {
    emit_for_warp(d, find_matrix_load(d.level), moved, {rows.base}).offset = rows.offset;
    if (transposes) emit_for_warp(d, transposer, named, moved);
  } else {
    if (transposes) emit_for_warp(d, transposer, moved, named);
    moved.push_back(rows.base);
    emit_for_warp(d, find_matrix_store(d.level), {}, moved).offset = rows.offset;
  }
}

}  // namespace

bool decode_matrix(decoder& d) {
  if (!listed("mma ldmatrix stmatrix movmatrix", d.name())) return false;
  d.take_one("sync");
  d.take_one("aligned");
  if (d.name() == "mma") {
    decode_multiply(d);
  } else {
    decode_transfer(d);
  }
  return true;
}

}  // namespace medusa::emulator::ptx
