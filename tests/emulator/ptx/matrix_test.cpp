// Tensor-core instructions, against the fragment layouts of the PTX manual.
#include <gtest/gtest.h>

#include <bit>

#include "tests/emulator/ptx/harness.hpp"

namespace medusa::testing {
namespace {

using u32 = std::uint32_t;
using thread_registers = std::array<u32, 16>;

// Runs `text` in one warp, on the registers %x0 to %x15. %r0 holds the lane, and `s` is shared memory.
std::vector<thread_registers> run_warp(const std::string& text, const std::vector<thread_registers>& lanes) {
  std::string loads;
  std::string stores;
  for (int i = 0; i < 16; ++i) {
    const std::string address = "[%data+" + std::to_string(4 * i) + "]";
    loads += "ld.u32 %x" + std::to_string(i) + ", " + address + ";";
    stores += "st.u32 " + address + ", %x" + std::to_string(i) + ";";
  }
  machine gpu(kernel_text(
      ".reg .b32 %x<16>; mov.u32 %r0, %laneid; mad.wide.u32 %data, %r0, 64, %data;" + loads + text + stores,
      ".shared .align 16 .b8 s[512];"));
  const auto data = gpu.upload(lanes);
  gpu.run("k", line(1, 32), data.data());
  return {data.begin(), data.end()};
}

// A small whole number, which every format holds exactly.
u32 encode(int number, std::string_view format) {
  const auto bits = std::bit_cast<u32>(static_cast<float>(number));
  if (format == "tf32") return bits | 0x1fff;  // the low bits do not count
  if (format == "bf16") return bits >> 16;
  if (format == "e5m2") return encode(number, "f16") >> 8;
  if (format == "e4m3" && number != 0)
    return (bits >> 24 & 0x80) | ((bits & 0x7fffffff) - (120U << 23)) >> 20;
  if (format == "f16" && number != 0)
    return (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112U << 23)) >> 13;
  return bits;
}

int a_at(int row, int k) { return (row * 7 + k * k * 3 + row * k) % 13 - 6; }
int b_at(int k, int column) { return (k * 5 + column * column + k * column * 2) % 11 - 5; }
int c_at(int row, int column) { return row * 8 + column - 50; }

struct product {
  int depth;
  std::string format;
  std::string sum_format;
  std::string operands;  // C and D start at %x0, A at %x4 and B at %x8
};

int elements_per_word(const std::string& format) {
  return format.starts_with('e') ? 4 : format.ends_with("16") ? 2 : 1;
}

void place(u32* registers, int index, int number, const std::string& format) {
  const int per_word = elements_per_word(format);
  registers[index / per_word] |= encode(number, format) << (32 / per_word * (index % per_word));
}

// With `multiplied`, the accumulators hold the result.
std::vector<thread_registers> fragments(const product& form, bool multiplied) {
  std::vector<thread_registers> lanes(32);
  const int per_word = elements_per_word(form.format);
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2;
    const int member = lane % 4;
    u32* const x = lanes[lane].data();
    const auto inner = [&](int i, int piece) { return (4 * piece + member) * per_word + i % per_word; };
    for (int i = 0; i < form.depth / 2; ++i) {
      const int word = i / per_word;
      place(x + 4, i, a_at(group + 8 * (word % 2), inner(i, word / 2)), form.format);
    }
    for (int i = 0; i < form.depth / 4; ++i)
      place(x + 8, i, b_at(inner(i, i / per_word), group), form.format);
    for (int i = 0; i < 4; ++i) {
      const int row = group + 4 * (i & 2);
      const int column = member * 2 + (i & 1);
      int sum = c_at(row, column);
      for (int k = 0; multiplied && k < form.depth; ++k) sum += a_at(row, k) * b_at(k, column);
      place(x, i, sum, form.sum_format);
    }
  }
  return lanes;
}

TEST(matrix, products_are_right_at_every_vector_level) {
  const std::string deep = "{%x0, %x1, %x2, %x3}, {%x4, %x5, %x6, %x7}, {%x8, %x9}, {%x0, %x1, %x2, %x3};";
  const std::string shallow = "{%x0, %x1, %x2, %x3}, {%x4, %x5}, {%x8}, {%x0, %x1, %x2, %x3};";
  const product forms[] = {
      {16, "f16", "f32", deep},
      {8, "f16", "f32", shallow},
      {16, "bf16", "f32", deep},
      {8, "bf16", "f32", shallow},
      {8, "tf32", "f32", deep},
      {4, "tf32", "f32", shallow},
      {32, "e4m3", "f32", deep},
      {16, "e4m3", "f32", shallow},
      {32, "e5m2", "f32", deep},
      {16, "f16", "f16", "{%x0, %x1}, {%x4, %x5, %x6, %x7}, {%x8, %x9}, {%x0, %x1};"},
  };
  for (const char* name : {"scalar", "baseline", "avx2", "avx512"}) {
    const setting level("MEDUSA_EMULATOR_VECTOR", name);
    for (const product& form : forms) {
      const std::string text = "mma.sync.aligned.m16n8k" + std::to_string(form.depth) + ".row.col." +
                               form.sum_format + "." + form.format + "." + form.format + "." +
                               form.sum_format + " " + form.operands;
      EXPECT_TRUE(run_warp(text, fragments(form, false)) == fragments(form, true)) << text << " at " << name;
    }
  }
}

u32 element(u32 matrix, u32 row, u32 column) { return matrix << 8 | row << 4 | column; }

// %x0 to %x3 hold a row of a matrix for each lane, %x4 to %x7 the four matrices' fragments, and
// %x8 to %x11 those of their transposes.
std::vector<thread_registers> matrices() {
  std::vector<thread_registers> lanes(32);
  for (u32 lane = 0; lane < 32; ++lane) {
    for (u32 i = 0; i < 4; ++i) {
      const u32 row = lane / 4;
      const u32 column = lane % 4 * 2;
      lanes[lane][i] = element(lane / 8, lane % 8, 2 * i) | element(lane / 8, lane % 8, 2 * i + 1) << 16;
      lanes[lane][4 + i] = element(i, row, column) | element(i, row, column + 1) << 16;
      lanes[lane][8 + i] = element(i, column, row) | element(i, column + 1, row) << 16;
    }
  }
  return lanes;
}

TEST(matrix, fragments_move_between_registers_and_shared_memory) {
  struct move {
    std::string text;  // leaves `count` results from %x12 on, which equal the registers from `first` on
    std::size_t first;
    std::size_t count;
  };
  const std::string rows_in = "st.shared.v4.u32 [%r1], {%x0, %x1, %x2, %x3}; bar.warp.sync -1;";
  const std::string rows_out = "bar.warp.sync -1; ld.shared.v4.u32 {%x12, %x13, %x14, %x15}, [%r1];";
  const move moves[] = {
      {rows_in + "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%x12, %x13, %x14, %x15}, [%r1];", 4, 4},
      {rows_in + "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%x12, %x13, %x14, %x15}, [%r1];", 8, 4},
      {rows_in + "setp.ge.u32 %p0, %r0, 16; @%p0 mov.u32 %r1, 9999;"
                 "ldmatrix.sync.aligned.x2.m8n8.shared.b16 {%x12, %x13}, [%r1];",
       4, 2},
      {rows_in + "cvt.u64.u32 %d0, %r1; cvta.shared.u64 %d0, %d0;"
                 "ldmatrix.sync.aligned.m8n8.x1.trans.b16 {%x12}, [%d0];",
       8, 1},
      {"stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r1], {%x4, %x5, %x6, %x7};" + rows_out, 0, 4},
      {"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%r1], {%x8, %x9, %x10, %x11};" + rows_out, 0, 4},
      {"movmatrix.sync.aligned.m8n8.trans.b16 %x12, %x5;", 9, 1},
  };
  for (const move& one : moves) {
    std::vector<thread_registers> expected = matrices();
    for (thread_registers& x : expected) std::copy_n(&x[one.first], one.count, &x[12]);
    const std::string scattered = "xor.b32 %r1, %r0, 13; mov.u32 %r2, s; mad.lo.u32 %r1, %r1, 16, %r2;";
    EXPECT_TRUE(run_warp(scattered + one.text, matrices()) == expected) << one.text;
  }
}

}  // namespace
}  // namespace medusa::testing
