// Instructions that use multicast addresses, and those for a cluster of one block.
#include <gmock/gmock.h>

#include "tests/emulator/ptx/harness.hpp"

namespace medusa::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using words = std::array<std::uint32_t, 4>;

// Runs one thread, with a multicast address in %d0. Returns %r0 to %r3, which start as 1 to 4.
words run(const std::string& body, std::vector<words>& copies, bool has_plain_multicast = false) {
  machine gpu(kernel_text("mov.u64 %d0, " + std::to_string(machine::multicast_address) +
                          "; mov.u32 %r0, 1; mov.u32 %r1, 2; mov.u32 %r2, 3; mov.u32 %r3, 4;\n" + body +
                          "\nst.v4.u32 [%data], {%r0, %r1, %r2, %r3};"));
  for (words& copy : copies) gpu.copies.emplace_back(std::as_writable_bytes(std::span(copy)));
  gpu.has_plain_multicast = has_plain_multicast;
  const auto out = gpu.allocate<words>(1);
  gpu.run("k", {}, out.data());
  return out.front();
}

std::uint32_t reduced(const std::string& modifiers, const std::vector<std::uint32_t>& values) {
  std::vector<words> copies;
  copies.reserve(values.size());
  for (const std::uint32_t value : values) copies.push_back({value});
  return run("multimem.ld_reduce" + modifiers + " %r0, [%d0];", copies).front();
}

ptx::fault fault_in(const std::string& body) {
  std::vector<words> copies(2);
  return fault_of([&] { run(body, copies); });
}

TEST(multimem, loads_the_reduction_of_all_copies) {
  EXPECT_EQ(reduced(".relaxed.sys.global.add.u32", {1, 20, 300}), 321U);
  EXPECT_EQ(reduced(".min.u32", {5, 0xffffffff}), 5U);
  EXPECT_EQ(reduced(".min.s32", {5, 0xffffffff}), 0xffffffffU);
  EXPECT_EQ(reduced(".weak.max.s32", {5, 0xffffffff}), 5U);
  EXPECT_EQ(reduced(".and.b32", {6, 3}), 2U);
  EXPECT_EQ(reduced(".or.b32", {6, 3}), 7U);
  EXPECT_EQ(reduced(".xor.b32", {6, 3}), 5U);
  EXPECT_EQ(reduced(".add.f32", {0x3f800000, 0x40000000}), 0x40400000U);  // 1 + 2
  EXPECT_EQ(reduced(".max.f16x2", {0x3c004000, 0x42003c00}), 0x42004000U);
}

// In bfloat16, 256 + 1 rounds back to 256, and 258 is the next number.
TEST(multimem, rounds_each_step_unless_it_accumulates_in_f32) {
  const std::vector<std::uint32_t> values{0x3f804380, 0x3f803f80, 0x3f803f80};
  EXPECT_EQ(reduced(".add.bf16x2", values), 0x40404380U);
  EXPECT_EQ(reduced(".add.acc::f32.bf16x2", values), 0x40404381U);
}

TEST(multimem, stores_and_reduces_into_every_copy) {
  std::vector<words> copies{{}, {10, 10, 10, 10}};
  run("multimem.red.release.sys.global.add.u32 [%d0+4], %r2;", copies);
  EXPECT_THAT(copies, ElementsAre(words{0, 3, 0, 0}, words{10, 13, 10, 10}));
  run("multimem.st.relaxed.sys.global.v4.f32 [%d0], {%r0, %r1, %r2, %r3};", copies);
  EXPECT_THAT(copies, Each(words{1, 2, 3, 4}));
  EXPECT_EQ(run("multimem.ld_reduce.add.v4.f16x2 {%r3, %r2, %r1, %r0}, [%d0];", copies), (words{8, 6, 4, 2}));
}

TEST(multimem, refuses_what_the_manual_does_not_define) {
  using enum ptx::fault_kind;
  EXPECT_EQ(fault_in("multimem.st.u32 [%data], %r0;").kind(), illegal_address);
  EXPECT_EQ(fault_in("multimem.st.u32 [%d0+2], %r0;").kind(), misaligned_address);
  EXPECT_EQ(fault_in("ld.global.u32 %r0, [%d0];").kind(), illegal_address);
  EXPECT_EQ(fault_in("st.global.u32 [%d0], %r0;").kind(), illegal_address);
  EXPECT_EQ(fault_in("multimem.st.f16 [%d0], %h0;").kind(), invalid_ptx);
  EXPECT_EQ(fault_in("multimem.ld_reduce.max.f32 %r0, [%d0];").kind(), invalid_ptx);
  EXPECT_EQ(fault_in("multimem.red.and.u32 [%d0], %r0;").kind(), invalid_ptx);
}

TEST(multimem, an_ordinary_store_reaches_every_copy_on_a_device_that_allows_it) {
  std::vector<words> copies(3);
  run("st.global.v2.u32 [%d0+8], {%r0, %r1};", copies, true);
  EXPECT_THAT(copies, Each(words{0, 0, 1, 2}));
}

TEST(cluster_of_one_block, has_a_barrier_and_its_own_shared_memory) {
  machine gpu(kernel_text(R"(
      mov.u32 %r0, %tid.x; mul.wide.u32 %d0, %r0, 4; cvta.shared.u64 %d1, cells;
      mapa.u64 %d2, %d1, 0; add.u64 %d2, %d2, %d0; st.u32 [%d2], %r0;
      barrier.cluster.arrive; barrier.cluster.wait;
      sub.u64 %d1, %d1, %d0; ld.u32 %r1, [%d1+252]; add.u32 %r1, %r1, %r0;
      add.u64 %d0, %d0, %data; st.u32 [%d0], %r1;)",
                          ".shared .align 4 .u32 cells[64];"));
  const auto out = gpu.allocate<unsigned>(64);
  gpu.run("k", line(1, 64), out.data());
  EXPECT_THAT(std::vector(out.begin(), out.end()), Each(63));
  const shape pair{.grid = {2, 1, 1}, .cluster = {2, 1, 1}};
  EXPECT_THAT(fault_of([&] { gpu.run("k", pair, out.data()); }).what(), HasSubstr("clusters of one block"));
}

}  // namespace
}  // namespace medusa::testing
