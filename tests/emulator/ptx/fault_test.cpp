// What is wrong in a kernel or its text must be an error that says so.
#include <gmock/gmock.h>

#include <random>

#include "tests/emulator/ptx/harness.hpp"

extern "C" const unsigned char ptx_kernels_image[];

namespace medusa::testing {
namespace {

using ::testing::HasSubstr;
using enum ptx::fault_kind;

struct mistake {
  ptx::fault_kind kind;
  const char* message;
  const char* body;
  const char* declarations = "";
};

// The kernel has 64 threads and 256 bytes of data. %r7 holds the thread's number.
void expect_faults(const std::vector<mistake>& mistakes) {
  for (const mistake& made : mistakes) {
    SCOPED_TRACE(std::string(made.declarations) + made.body);
    const ptx::fault raised = fault_of([&] {
      machine gpu(kernel_text(std::string("mov.u32 %r7, %tid.x;") + made.body, made.declarations));
      gpu.run("k", line(1, 64), gpu.allocate<char>(256).data());
    });
    EXPECT_EQ(raised.kind(), made.kind) << raised.what();
    EXPECT_THAT(raised.what(), HasSubstr(made.message));
  }
}

TEST(fault, follows_a_bad_access) {
  constexpr const char* shared = ".shared .align 4 .b8 s[16];";
  constexpr const char* constant = ".const .u32 c = 1;";
  expect_faults({
      {illegal_address, "address 0x0, which is not mapped", "ld.global.u32 %r0, [0];"},
      {illegal_address, "4-byte write to generic", "st.u32 [%data+256], 1;"},
      {illegal_address, "1-byte read of global", "ld.global.u8 %r0, [%data+-1];"},
      {illegal_address, "thread (63,0,0)", "mad.wide.u32 %d0, %r7, 4, %data; ld.global.u32 %r0, [%d0+4];"},
      {illegal_address, "thread (22,0,0)", "mad.wide.u32 %d0, %r7, 12, %data; st.global.u32 [%d0], 0;"},
      {illegal_address, "not mapped", "atom.global.add.u32 %r0, [%data+256], 1;"},
      {illegal_address, "not mapped", "ld.u8 %r0, [%d5];"},
      {illegal_address, "out of range: 16 bytes", "ld.shared.u32 %r0, [s+16];", shared},
      {illegal_address, "not mapped", "cvta.shared.u64 %d0, s; ld.global.u32 %r0, [%d0];", shared},
      {illegal_address, "not mapped", "mov.u64 %d0, s; ld.u32 %r0, [%d0];", shared},
      {illegal_address, "out of range: 8 bytes", ".local .u64 l; st.local.u32 [l+8], 0;"},
      {illegal_address, "local memory", ".local .u32 l; cvta.local.u64 %d0, l; red.add.u32 [%d0], 1;"},
      {illegal_address, "out of range: 8 bytes", "ld.param.u32 %r0, [data+8];"},
      {illegal_address, "read-only", "st.param.u32 [data], 0;"},
      {illegal_address, "read-only", "cvta.const.u64 %d0, c; st.u32 [%d0], 0;", constant},
      {misaligned_address, "4-byte read", "ld.global.u32 %r0, [%data+2];"},
      {misaligned_address, "16-byte write", "st.global.v4.u32 [%data+8], {0, 0, 0, 0};"},
      {misaligned_address, "thread (1,0,0)", "mad.wide.u32 %d0, %r7, 2, %data; ld.u32 %r0, [%d0];"},
      {misaligned_address, "8-byte write", "red.global.add.v2.f32 [%data+4], {%r0, %r0};"},
      {misaligned_address, "shared", "atom.shared.exch.b32 %r0, [s+1], 0;", shared},
      {misaligned_address, "16-byte read of shared", "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [s+8];",
       shared},
      {misaligned_address, "global", "cp.async.ca.shared.global [s], [%data+4], 8;", shared},
  });
}

TEST(fault, follows_a_trap_or_a_deadlock) {
  expect_faults({
      {trap, "kernel k, block (0,0,0), thread (33,0,0), PTX line 8", "setp.eq.u32 %p0, %r7, 33; @%p0 trap;"},
      {trap, "deadlock", "shr.u32 %r0, %r7, 5; bar.sync %r0;"},
      {trap, "deadlock", "setp.eq.u32 %p0, %r7, 0; @%p0 bar.sync 0; @!%p0 bar.warp.sync -1;"},
      {trap, "all 32 threads",
       "setp.eq.u32 %p0, %r7, 3; @%p0 exit; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r7;"},
      {trap, "no barrier 16", "bar.sync 16;"},
      {trap, "not in its own member mask", "shfl.sync.idx.b32 %r0, %r7, 0, 31, 0xffff;"},
  });
}

TEST(fault, names_what_is_not_implemented) {
  constexpr auto kind = unsupported_instruction;
  expect_faults({
      {kind, "frobnicate.u32", "frobnicate.u32 %r0;"},
      {kind, "frobnicate", "ret; frobnicate;"},
      {kind, "the modifier .twice", "add.twice.s32 %r0, %r1, %r2;"},
      {kind, "add.u8", "add.u8 %h0, %h1, %h2;"},
      {kind, "mma.sync.aligned.m8n8k4",
       "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%d0, %d1}, {%d2}, {%d3}, {%d0, %d1};"},
      {kind, "tex.1d", "tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [%d0, {%r4}];"},
      {kind, "ld.shared::cluster", "ld.shared::cluster.u32 %r0, [%r1];"},
      {kind, "%envreg3", "mov.u32 %r0, %envreg3;"},
      {kind, "recursive", "call f;", ".func f() { call f; }"},
      {kind, "external function f", "call f;", ".extern .func f();"},
      {kind, "through a pointer", "shape: .callprototype _ (); call %d0, (), shape;"},
      {kind, "image, which is declared with .texref", "mov.u64 %d0, image;", ".global .texref image;"},
      {kind, ".b128", ".reg .b128 %q; mov.b64 %d0, %q;"},
      {kind, "inside a function", ".global .u32 g; ld.u32 %r0, [g];"},
      {kind, "short rows", "ld.u32 %r0, [g];", ".global .u32 g[2][2] = {{1}, {2}};"},
  });
}

TEST(fault, says_what_is_malformed) {
  expect_faults({
      {invalid_ptx, "line 9: expected ';', found 'ret'", "mov.u32 %r0, 1"},
      {invalid_ptx, "%r8 is not a declared register", "mov.u32 %r8, 1;"},
      {invalid_ptx, "%q is not declared", "mov.u32 %r0, %q;"},
      {invalid_ptx, "%d0 is .b64, where .u32 is needed", "add.u32 %r0, %d0, 1;"},
      {invalid_ptx, "%d1 is not an array", "mov.u64 %d0, %d1[0];"},
      {invalid_ptx, "too few operands", "add.u32 %r0, 1;"},
      {invalid_ptx, "too many operands", "add.u32 %r0, 1, 2, 3;"},
      {invalid_ptx, "wrong number of elements", "ld.v4.u32 {%r0, %r1}, [%data];"},
      {invalid_ptx, "'nowhere' is not a label", "bra nowhere;"},
      {invalid_ptx, "label here is defined twice", "here: here:"},
      {invalid_ptx, "found '0f3F80'", "mov.f32 %r0, 0f3F80;"},
      {invalid_ptx, "found '18446744073709551616'", "mov.u64 %d0, 18446744073709551616;"},
      {invalid_ptx, "a comment does not end", "/*"},
      {invalid_ptx, "the text ends", "{"},
      {invalid_ptx, "another state space", "ld.shared.u32 %r0, [g];", ".global .u32 g;"},
      {invalid_ptx, "another module", "ld.u32 %r0, [g];", ".extern .global .u32 g;"},
      {invalid_ptx, "arguments do not match f", "call f;", ".func f(.param .b32 a) {}"},
      {invalid_ptx, "more than a GPU has", ".local .b8 l[1000000]; st.local.u8 [l], 0;"},
      {invalid_ptx, "g is declared twice", "", ".global .u32 g; .global .u32 g;"},
      {invalid_ptx, "too long", "", ".global .u32 g[1] = {1, 2};"},
      {invalid_ptx, "h is not a global variable", "", ".global .u64 g = generic(h);"},
      {invalid_ptx, "not a power of two", "", ".global .align 3 .u32 g;"},
      {invalid_ptx, "is above", "", ".global .u64 g[4294967296][4294967296];"},
      {invalid_ptx, "exceed 32764 bytes", "", ".entry big(.param .b8 p[40000]) {}"},
  });
  for (const char* text :
       {"",
        "\x7f"
        "ELF",
        ".version 9.0 .target compute_80", ".version 9.0 .target sm_80 .address_size 32"}) {
    EXPECT_EQ(fault_of([&] { static_cast<void>(ptx::module::parse(text)); }).kind(), invalid_ptx) << text;
  }
}

TEST(fault, in_one_kernel_spares_the_others) {
  machine gpu(kernel_text("st.u32 [%data], 7;",
                          ".global .texref image; .entry broken() { .reg .b128 %q; frobnicate; }"));
  EXPECT_EQ(fault_of([&] { gpu.run("broken", {}); }).kind(), unsupported_instruction);
  const auto word = gpu.allocate<int>(1);
  gpu.run("k", {}, word.data());
  EXPECT_EQ(word[0], 7);
}

TEST(fault, in_a_long_text_waits_for_the_launch_and_keeps_its_line) {
  const std::string padding = ".func pad() { // }\n .pragma \"}\"; /* { */" + std::string(100000, '\n') + "}";
  machine gpu(kernel_text(".shared .u32 s[3]; st.u32 [s], 7; ld.u32 %r0, [s]; st.u32 [%data], %r0;",
                          padding + ".entry broken() { 12; }"));
  for (int attempt = 0; attempt < 2; ++attempt)
    EXPECT_THAT(fault_of([&] { gpu.run("broken", {}); }).what(), HasSubstr("line 100005: expected a name"));
  EXPECT_EQ(std::size_t{gpu.kernel("k").static_shared_bytes}, 12U);
  const auto word = gpu.allocate<int>(1);
  gpu.run("k", {}, word.data());
  EXPECT_EQ(word[0], 7);
}

TEST(fault, in_one_block_ends_those_that_spin) {
  machine gpu(kernel_text(R"(
    mov.u32 %r0, %ctaid.x; setp.eq.u32 %p0, %r0, 5; @%p0 trap;
    again: ld.volatile.u32 %r0, [%data]; bra again;)"));
  EXPECT_THAT(fault_of([&] { gpu.run("k", line(8, 1), gpu.allocate<int>(1).data()); }).what(),
              HasSubstr("block (5,0,0)"));
}

TEST(fault, spares_a_lane_that_is_switched_off) {
  machine gpu(kernel_text(R"(
    mov.u32 %r0, %tid.x; mad.wide.u32 %d0, %r0, 4, %data; setp.lt.u32 %p0, %r0, 3;
    @%p0 ld.u32 %r1, [%d0]; add.u32 %r1, %r1, %r0; @%p0 st.u32 [%d0], %r1;)"));
  const auto words = gpu.upload<int>({10, 20, 30});
  gpu.run("k", line(1, 64), words.data());
  EXPECT_EQ(words[2], 32);
}

TEST(poison, fills_the_memory_and_registers_of_every_block) {
  machine gpu(kernel_text(R"(
    .local .u32 l; .shared .u32 s;
    mov.u32 %r0, %ctaid.x; mad.wide.u32 %data, %r0, 16, %data;
    ld.local.u32 %r1, [l]; ld.shared.u32 %r2, [s]; ld.shared.u32 %r3, [dynamic];
    st.v4.u32 [%data], {%r1, %r2, %r3, %r4};
    st.local.u32 [l], 0; st.shared.u32 [s], 0; st.shared.u32 [dynamic], 0; mov.u32 %r4, 0;)",
                          ".extern .shared .u32 dynamic[];"));
  const auto words = gpu.allocate<unsigned>(4 * 8);
  gpu.run("k", {.grid = {8, 1, 1}, .dynamic_shared_bytes = 4}, words.data());
  EXPECT_EQ(std::ranges::count(words, 0xffffffff), 4 * 8);
}

// Runs each kernel with no memory, and already cancelled. That compiles it, and no more.
void compile_all(std::string text) {
  const auto parsed = ptx::module::parse(std::move(text));
  const std::vector<std::uint64_t> addresses(parsed->variables().size());
  const std::atomic<bool> cancel = true;
  for (std::size_t i = 0; i < parsed->kernels().size(); ++i) {
    const std::vector<std::byte> parameters(parsed->kernels()[i].parameter_bytes);
    const ptx::fault raised = fault_of([&] {
      parsed->run(
          {.kernel = i, .parameters = parameters, .variable_addresses = addresses, .cancel = &cancel});
    });
    if (raised.kind() != cancelled) throw ptx::fault(raised);
  }
}

TEST(fault, is_the_worst_that_damaged_text_causes) {
  const std::string text = reinterpret_cast<const char*>(ptx_kernels_image);
  compile_all(text);
  std::mt19937 random(static_cast<unsigned>(text.size()));
  constexpr int rounds = 400;
  int refused = 0;
  for (int round = 0; round < rounds; ++round) {
    std::string damaged = text;
    const std::size_t at = random() % text.size();
    switch (round % 4) {
      case 0: damaged.resize(at); break;
      case 1: damaged[at] = static_cast<char>(random()); break;
      case 2: damaged.erase(at, random() % 20); break;
      default: damaged.insert(at, text.substr(random() % text.size(), random() % 40));
    }
    try {
      compile_all(damaged);
    } catch (const ptx::fault& raised) {
      EXPECT_THAT(raised.kind(), ::testing::AnyOf(invalid_ptx, unsupported_instruction)) << raised.what();
      ++refused;
    }
  }
  EXPECT_GT(refused, rounds / 2);
}

}  // namespace
}  // namespace medusa::testing
