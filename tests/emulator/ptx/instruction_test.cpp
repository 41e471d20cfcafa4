// Single instructions: values worked out from the PTX manual, and vector forms against scalar ones.
#include <gtest/gtest.h>

#include <sstream>

#include "tests/emulator/ptx/harness.hpp"
#include "tests/emulator/ptx/operands.hpp"

namespace medusa::testing {
namespace {

using u64 = std::uint64_t;

constexpr std::size_t words_per_thread = 5;

// Each thread has a result and four inputs. `text` finds input N in %dN, %rN, %hN and %pN, and
// leaves its result in one of those numbered 0. A thread with an odd fourth input has %p7 false,
// unless it is in the first half of its block.
std::vector<u64> evaluate(const std::string& text, std::vector<u64> words) {
  std::ostringstream body;
  body << "mov.u32 %r6, %tid.x; mov.u32 %r7, %ctaid.x; mad.lo.u32 %r7, %r7, 64, %r6;\n"
       << "mad.wide.u32 %data, %r7, " << 8 * words_per_thread << ", %data;\n";
  for (std::size_t i = 0; i < words_per_thread; ++i) {
    body << "ld.global.u64 %d" << i << ", [%data+" << 8 * i << "]; cvt.u32.u64 %r" << i << ", %d" << i
         << "; mov.b32 {%h" << i << ", _}, %r" << i << "; and.b32 %r7, %r" << i << ", 1; setp.ne.u32 %p" << i
         << ", %r7, 0;\n";
  }
  body << "setp.lt.or.u32 %p7, %r6, 32, !%p4;\n" << text << ";\n";
  if (text.find("%r0") != std::string::npos) body << "cvt.u64.u32 %d0, %r0;";
  if (text.find("%h0") != std::string::npos) body << "cvt.u64.u16 %d0, %h0;";
  if (text.find("%p0") != std::string::npos) body << "selp.u64 %d0, 1, 0, %p0;";
  body << "st.global.u64 [%data], %d0;";

  machine gpu(kernel_text(body.str()));
  const auto data = gpu.upload(words);
  const auto threads = static_cast<unsigned>(words.size() / words_per_thread);
  gpu.run("k", line((threads + 63) / 64, std::min(threads, 64U)), data.data());
  std::ranges::copy(data, words.begin());
  return words;
}

struct known_value {
  const char* text;
  u64 result;
  std::array<u64, 4> inputs;
};

constexpr u64 one = 0x3f800000;
constexpr u64 nan = 0x7fffffff;
constexpr u64 ones = ~u64{0};

constexpr known_value known_values[] = {
    {".shared .u32 s[8]; mov.u64 %d5, s[3]; mov.u64 %d6, s; sub.u64 %d0, %d5, %d6", 12, {}},
    {".shared .u16 s[8]; st.shared.u16 s[3], %h1; ld.shared.u16 %h0, [s+6]", 77, {77}},
    {".local .u64 l[4]; st.local.u64 [l+16], %d1; ld.local.u64 %d0, l[2]", 78, {78}},
    {"add.sat.s32 %r0, %r1, %r2", 0x7fffffff, {0x7ffffffe, 5}},
    {"sub.sat.s32 %r0, %r1, %r2", 0x80000000, {0x80000001, 5}},
    {"add.cc.u32 %r5, %r1, %r2; addc.u32 %r0, %r3, 0", 8, {0xffffffff, 1, 7}},
    {"sub.cc.u64 %d5, %d1, %d2; subc.u64 %d0, %d3, 0", 6, {0, 1, 7}},
    {"mad.lo.cc.u32 %r5, %r1, %r2, %r3; madc.hi.u32 %r0, %r1, %r2, 0", 2, {0xffffffff, 2, 2}},
    {"mul.wide.s16 %r0, %h1, %h2", 0xfffffffa, {0xfffe, 3}},
    {"mul24.lo.s32 %r0, %r1, %r2", 0xfffffffd, {0x12ffffff, 3}},
    {"mad24.hi.u32 %r0, %r1, %r2, %r3", 0x40000001, {0x800000, 0x800000, 1}},
    {"div.s64 %d0, %d1, %d2", u64{1} << 63, {u64{1} << 63, ones}},
    {"sad.s32 %r0, %r1, %r2, %r3", 15, {0xfffffffe, 3, 10}},
    {"abs.s16 %h0, %h1", 2, {0xfffe}},
    {"shl.b32 %r0, %r1, %r2", 0, {1, 32}},
    {"shr.s16 %h0, %h1, %r2", 0xffff, {0x8000, 100}},
    {"brev.b32 %r0, %r1", 0xc0000001, {0x80000003}},
    {"bfind.s32 %r0, %r1", 3, {0xfffffff0}},
    {"bfind.shiftamt.u32 %r0, %r1", 27, {0x10}},
    {"bfind.u64 %r0, %d1", 0xffffffff, {0}},
    {"fns.b32 %r0, %r1, 3, 2", 5, {0xaaaaaaaa}},
    {"fns.b32 %r0, %r1, 2, -1", 1, {0xaaaaaaaa}},
    {"bfe.s32 %r0, %r1, 4, 4", 0xfffffffa, {0x1a5}},
    {"bfe.u64 %d0, %d1, 60, 8", 0xf, {ones}},
    {"bfi.b32 %r0, %r1, %r2, 8, 4", 0x11111f11, {0xff, 0x11111111}},
    {"bmsk.wrap.b32 %r0, 4, 8", 0xff0, {}},
    {"szext.clamp.s32 %r0, %r1, 4", 0xfffffff9, {0x19}},
    {"lop3.b32 %r0, %r1, %r2, %r3, 0xca", 0x1278, {0xff00, 0x1234, 0x5678}},
    {"prmt.b32 %r0, %r1, %r2, 0xf740", 0xff885511, {0x44332211, 0x88776655}},
    {"prmt.b32.f4e %r0, %r1, %r2, 1", 0x55443322, {0x44332211, 0x88776655}},
    {"shf.l.clamp.b32 %r0, %r1, %r2, 40", 0x12345678, {0x12345678, 0}},
    {"dp4a.s32.u32 %r0, %r1, %r2, %r3", 300 - 255 + 6, {0x000002ff, 0x000003ff, 300}},
    {"dp2a.hi.u32.s32 %r0, %r1, %r2, %r3", 100 - 3 + 8, {0x00020003, 0x04ff0000, 100}},
    {"cnot.b32 %r0, %r1", 1, {0}},
    {"slct.u32.s32 %r0, %r1, %r2, %r3", 8, {7, 8, 0xffffffff}},
    {"set.lo.f32.u32 %r0, %r1, %r2", one, {1, 0xffffffff}},
    {"set.gt.f16x2.f16x2 %r0, %r1, %r2", 0x3c000000, {0x40003c00, 0x3c004000}},
    {"setp.lt.s32 %p5|%p0, %r1, %r2", 1, {2, 1}},
    {"setp.nan.and.f32 %p0, %r1, %r2, !%p3", 1, {nan, one, 0}},
    {"testp.subnormal.f32 %p0, %r1", 1, {1}},
    {"mov.b64 %d0, {%h1, %h2, %h3, %h1}", 0x0001000300020001, {1, 2, 3}},
    {"cvt.sat.u8.s32 %r0, %r1", 0, {0xffffffff}},
    {"cvt.sat.s8.u32 %r0, %r1", 127, {300}},
    {"cvt.s32.s8 %r0, %r1", 0xffffff80, {0x1280}},
    {"cvt.rzi.s32.f32 %r0, %r1", 0x7fffffff, {0x7f800000}},
    {"cvt.rzi.u32.f32 %r0, %r1", 0, {0xbf800000}},
    {"cvt.rni.s32.f32 %r0, %r1", 0, {nan}},
    {"cvt.rni.s32.f32 %r0, %r1", 2, {0x40200000}},
    {"cvt.rna.tf32.f32 %r0, %r1", 0x3f802000, {0x3f801000}},
    {"cvt.rn.relu.f16x2.f32 %r0, %r1, %r2", 0x3c000000, {one, 0xbf800000}},
    {"cvt.rn.satfinite.f16.f32 %h0, %r1", 0x7bff, {0x7f800000}},
    {"add.ftz.f32 %r0, %r1, %r2", 0, {0x007fffff, 0x007fffff}},
    {"mul.sat.f32 %r0, %r1, %r1", one, {0x40200000}},
    {"mul.f32 %r0, %r1, %r2", nan, {0x7f800000, 0}},
    {"min.f32 %r0, %r1, %r2", 0x80000000, {0, 0x80000000}},
    {"max.NaN.f32 %r0, %r1, %r2", nan, {one, 0x7fc00001}},
    {"max.xorsign.abs.f32 %r0, %r1, %r2", 0xc0200000, {0xbf800000, 0x40200000}},
    // 1.125 * 1.03125 lies halfway between two bf16 values, and only an exact sum sees the addend.
    {"fma.rn.bf16 %h0, %h1, %h2, %h3", 0x3f95, {0x3f90, 0x3f84, 0x0080}},
    {"fma.rn.relu.f16x2 %r0, %r1, %r2, %r3", 0x45000000, {0x40004000, 0x4000c000, 0x3c003c00}},
    {"ex2.approx.f16 %h0, %h1", 0x4400, {0x4000}},
    {"st.global.u64 [%data], %d1; ld.global.s8 %d0, [%data+1]", ones - 1, {0xfe00}},
    {"st.global.v4.u8 [%data], {%h1, %h2, %h3, %h1}; ld.u32 %r0, [%data]", 0x01030201, {0x701, 2, 3}},
    {"st.u32 [%data], 0; red.global.add.f32 [%data], %r1; ld.u32 %r0, [%data]", 0, {1}},
    {".shared .u32 s; st.u32 [s], 0; red.shared.add.f32 [s], %r1; ld.u32 %r0, [s]", 1, {1}},
    {"add.s16x2 %r0, %r1, %r2", 0x00030000, {0x0001ffff, 0x00020001}},
    {"max.relu.s32 %r0, %r1, %r2", 0, {0xfffffffe, 0xffffffff}},
    {"max.relu.s32 %r0, %r1, %r2", 5, {0xfffffffe, 5}},
    {"min.relu.s32 %r0, %r1, %r2", 0, {0xfffffffe, 5}},
    {"min.relu.s32 %r0, %r1, %r2", 3, {3, 5}},
    {"max.s16x2 %r0, %r1, %r2", 0x00010002, {0xffff0002, 0x00018000}},
    {"min.u16x2 %r0, %r1, %r2", 0x00010002, {0xffff0002, 0x00018000}},
    {"fma.rn.f32x2 %d0, %d1, %d1, %d2", 0x40a0000040000000, {0x400000003f800000, one << 32 | one}},
    {"sub.rn.f32.bf16 %r0, %h1, %r2", 0x40000000, {0x4040, one}},
    {"fma.rn.f32.f16 %r0, %h1, %h2, %r3", 0x40e00000, {0x4000, 0x4200, one}},
    {"max.f32 %r0, %r1, %r2, %r3", 0x40000000, {one, nan, 0x40000000}},
    {"st.u64 [%data], %d1; atom.global.add.v2.f32 {%r2, %r3}, [%data], {%r3, %r2}; ld.u64 %d0, [%data]",
     0x4040000040000000,
     {one << 32 | one, 0x40000000, one}},
    {"st.u64 [%data], %d1; atom.global.add.noftz.v4.f16 {_, _, %h0, _}, [%data], {%h2, %h2, %h2, %h2}",
     0x4200,
     {0x4400420040003c00, 0x3c00}},
    {"createpolicy.fractional.L2::evict_last.b64 %d5, 1.0; ld.global.L2::cache_hint.u32 {%r0}, [%data+8], "
     "%d5",
     9,
     {9}},
    {"elect.sync %r5|%p0, 1", 1, {}},
    {".local .align 32 .b8 l[32]; st.local.v8.u32 [l], {0, 1, 2, 3, 4, %r1, 6, 7};"
     "ld.local.v8.b32 {_, _, _, _, _, %r5, _, %r6}, [l]; add.u32 %r0, %r5, %r6",
     107,
     {100}},
    {"isspacep.shared %p0, %data", 0, {}},
    {"isspacep.global %p0, %data", 1, {}},
};

TEST(instruction, gives_the_value_that_the_manual_defines) {
  for (const known_value& known : known_values) {
    const auto [a, b, c, d] = known.inputs;
    EXPECT_EQ(evaluate(known.text, {0x5555, a, b, c, d})[0], known.result) << known.text;
  }
}

// Operands, and the opcodes that take them and have a vector form.
constexpr std::pair<const char*, const char*> vector_forms[] = {
    {"%p0, %p1", "mov.pred not.pred"},
    {"%p0, %p1, %p2", "and.pred or.pred xor.pred"},
    {"%p0, %h1, %h2", "setp.eq.s16 setp.ne.s16"},
    {"%p0, %r1, %r2",
     "setp.eq.s32 setp.ne.s32 setp.lt.s32 setp.le.s32 setp.gt.s32 setp.ge.s32 setp.lt.u32 setp.le.u32 "
     "setp.gt.u32 setp.ge.u32 setp.eq.f32 setp.neu.f32 setp.lt.f32 setp.le.f32 setp.gt.f32 setp.ge.f32 "
     "setp.leu.f32 setp.geu.f32 setp.nan.f32 setp.eq.ftz.f32"},
    {"%p0, %d1, %d2",
     "setp.eq.s64 setp.ne.s64 setp.lt.s64 setp.le.s64 setp.gt.s64 setp.ge.s64 setp.lt.u64 setp.ge.u64"},
    {"%h0, %r1", "cvt.u16.u32 cvt.rn.bf16.f32 cvt.rn.f16.f32"},
    {"%h0, %h1, %h2", "add.s16 sub.s16 mul.lo.s16 and.b16 or.b16 xor.b16"},
    {"%h0, %h1, %r2", "shl.b16 shr.u16"},
    {"{_, %h0}, %r1", "mov.b32"},
    {"%r0, {%h1, %h2}", "mov.b32"},
    {"%r0, %h1", "cvt.u32.u16 cvt.s32.s16 cvt.f32.bf16 cvt.f32.f16"},
    {"%r0, %r1",
     "mov.b32 neg.s32 not.b32 rcp.rn.f32 sqrt.rn.f32 neg.f32 abs.f32 ex2.approx.f32 ex2.approx.ftz.f32 "
     "cvt.rn.f32.s32 cvt.rn.f32.u32 cvt.sat.f32.f32 cvt.u16.u32 cvt.s32.s16 cvt.u32.u8"},
    {"%r0, %r1, %r2",
     "add.s32 sub.s32 mul.lo.s32 mul.hi.s32 mul.hi.u32 div.s32 div.u32 rem.s32 rem.u32 min.s32 max.s32 "
     "min.u32 max.u32 and.b32 or.b32 xor.b32 shl.b32 shr.u32 shr.s32 add.f32 sub.f32 mul.f32 div.rn.f32 "
     "div.full.f32 min.f32 max.f32 add.ftz.f32 sub.ftz.f32 mul.ftz.f32 cvt.rn.bf16x2.f32 "
     "cvt.rn.f16x2.f32 max.ftz.f32"},
    {"%r0, %r0, %r1", "add.s32 mul.f32"},
    {"%r0, %r1, %r2, %r3", "mad.lo.s32 prmt.b32 fma.rn.f32 fma.rn.ftz.f32 fma.rm.f32 bfe.u32"},
    {"%r0, %r1, %r2, %r3, %r4", "bfi.b32"},
    {"%r0, %r1, %r2, %p3", "selp.b32"},
    {"%r0, %d1", "cvt.u32.u64 cvt.s32.s64"},
    {"{%r0, _}, %d1", "mov.b64"},
    {"{_, %r0}, %d1", "mov.b64"},
    {"%r0, [%data+10]", "ld.global.u8 ld.global.s8 ld.global.s16"},
    {"%d0, [%data+12]", "ld.global.u32 ld.global.s32"},
    {"%d0, {%r1, %r2}", "mov.b64"},
    {"%d0, %r1", "cvt.u64.u32 cvt.s64.s32"},
    {"%d0, %r1, %r2", "mul.wide.s32 mul.wide.u32"},
    {"%d0, %d1", "mov.b64 cvt.s64.s32"},
    {"%d0, %d1, %r2", "shl.b64 shr.u64 shr.s64"},
    {"%d0, %d1, %d2", "add.s64 sub.s64 mul.lo.s64 and.b64 or.b64 xor.b64 add.f64 mul.f64"},
    {"%d0, %d1, %d2, %d3", "mad.lo.s64 fma.rn.f64"},
    {"%d0, %d1, %d2, %p3", "selp.b64"},
};

TEST(instruction, gives_the_same_bits_at_every_vector_level) {
  const std::vector<u64> words = awkward_words(words_per_thread * 2048);
  for (const auto& [operands, opcodes] : vector_forms) {
    std::istringstream list(opcodes);
    for (std::string opcode; list >> opcode;) {
      const std::string text = "@%p7 " + opcode + " " + operands;
      const auto at_level = [&](const char* name) {
        const setting level("MEDUSA_EMULATOR_VECTOR", name);
        return evaluate(text, words);
      };
      const std::vector<u64> expected = at_level("scalar");
      for (const char* level : {"baseline", "avx2", "avx512"}) {
        const std::vector<u64> found = at_level(level);
        const auto [wrong, right] = std::ranges::mismatch(found, expected);
        EXPECT_TRUE(wrong == found.end())
            << text << " at " << level << std::hex << " gives " << *wrong << ", not " << *right << ", for "
            << wrong[1] << ", " << wrong[2] << ", " << wrong[3];
      }
    }
  }
}

TEST(instruction, refuses_an_unknown_vector_level) {
  const setting level("MEDUSA_EMULATOR_VECTOR", "fastest");
  EXPECT_THROW(evaluate("mov.b32 %r0, 1", {0, 0, 0, 0, 0}), std::invalid_argument);
}

}  // namespace
}  // namespace medusa::testing
