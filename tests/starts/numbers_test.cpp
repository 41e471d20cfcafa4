// Two numbers side by side can spell an address at which something is mapped. They stay numbers, and pointers
// stay pointers, wherever the kernel and the driver put things.

#include <sys/mman.h>
#include <sys/resource.h>

#include "tests/starts/scenario.hpp"
#include "tests/support/sanitizers.hpp"

namespace medusa::testing {
namespace {

// Returns a number that spells a mapped address when it follows another: one in the driver's own region, or
// one in a huge mapping, like the arena of a sanitizer or of a language's runtime.
unsigned upper_half(const program& engine) {
  if (engine.variant().starts_with("low")) return 2;
  void* const wanted = as_pointer(0x4000ULL << 32);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  MUST_HOLD(mmap(wanted, 2ULL << 40, PROT_READ, flags, -1, 0) == wanted);
  return 0x4010;
}

std::vector<std::string> places() {
  return has_shadow_memory ? std::vector<std::string>{"low"} : std::vector<std::string>{"low", "huge"};
}

// Where libraries and the kernel put things differs between starts.
TEST(numbers, that_a_replay_writes_may_spell_an_address_in_one_start_only) {
  if (has_shadow_memory) GTEST_SKIP() << "The sanitizer has taken that address.";
  scenario starts([](program& engine) {
    void* const wanted = as_pointer(0x4000ULL << 32);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    if (std::getenv("MEDUSA_ARCHIVE") != nullptr)
      MUST_HOLD(mmap(wanted, 1 << 20, PROT_NONE, flags, -1, 0) == wanted);
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.launch("store", out, 0x3fff); }); });
    MUST(medusa_ready());
    engine.run("graph");
    engine.show(out);
  });
  EXPECT_THAT(starts.expect_captured().err, HasSubstr("replays 1 more"));
  starts.expect_stages("restored");
}

TEST(numbers, in_a_global_are_saved) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const std::string text = R"(
      .version 7.0
      .target sm_52
      .address_size 64
      .visible .global .align 8 .u32 pair[2] = {5, )" +
                             std::to_string(upper_half(engine)) + R"(};
      .visible .entry count(.param .u64 out) {
        .reg .b32 %count;
        .reg .b64 %out;
        ld.param.u64 %out, [out];
        atom.global.add.u32 %count, [pair], 1;
        red.global.max.u32 [%out], %count;
        ret;
      })";
    engine.stage("graphs", [&] {
      MUST(cuModuleLoadData(&engine.module, text.c_str()));
      engine.launch("count", engine.buffer(0));
      engine.put("graph", [&] { engine.launch("count", out); });
    });
    engine.run_undescribed("graph");
    engine.show(out);
  });
  for (const std::string& place : places()) {
    starts.options = {"--no-check"};  // the comparison would repair what the recording left out
    starts.expect_captured(place);
    starts.options = {};
    starts.expect_stages("restored", place);
  }
}

TEST(numbers, in_a_value_are_compared) {
  scenario starts([](program& engine) {
    engine.start();
    engine.buffer(0);
    const unsigned pair[] = {engine.variant().ends_with("changed") ? 6U : 5U, upper_half(engine)};
    engine.stage("runs", [&] {
      MUST(medusa_always_run("it is a test"));
      MUST(medusa_put_value("pair", pair, sizeof pair));
    });
    add_plain_stage(engine);
  });
  for (const std::string& place : places()) {
    starts.expect_always_runs("it is a test", place);
    starts.expect_miss("always_runs,earlier_miss", "put other values", place + " changed");
  }
}

TEST(numbers, in_a_buffer_are_compared) {
  if (has_shadow_memory) GTEST_SKIP() << "The sanitizer may be keeping the addresses.";
  scenario starts([](program& engine) {
    engine.start();
    const unsigned first = upper_half(engine);
    const CUdeviceptr earlier = engine.buffer(first);
    engine.stage("writes", [&] { engine.launch("store", earlier, first + words); });
    add_plain_stage(engine);
    engine.show(earlier);
  });
  starts.expect_captured("huge");
  starts.expect_stages("restored,restored", "huge");
}

// In another start, the pool may put a different buffer just before that address.
TEST(low_pointers, to_the_end_of_a_pools_buffer_make_a_stage_run) {
  ONLY_ON_EMULATOR();
  if (has_shadow_memory) GTEST_SKIP() << "The sanitizer may be keeping the addresses.";
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    CUdeviceptr pooled = 0;
    MUST(cuMemAllocAsync(&pooled, two_mebibytes, engine.stream));
    MUST_HOLD(pooled < 1ULL << 40);
    engine.stage("graphs", [&] {
      engine.put("graph", [&] { engine.launch("mix_table", out, pooled + two_mebibytes, 0); });
    });
    add_plain_stage(engine);
  });
  starts.expect_always_runs("it points at");
}

// Slurm removes the limit. Linux then puts shared objects below the program, and far from the stack.
TEST(host_pointers, are_recognised_without_a_limit_on_the_stack) {
  if (has_shadow_memory) GTEST_SKIP() << "Sanitizers need the usual layout.";
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr table = engine.buffer(0);
    const CUdeviceptr in_library = as_address(dlsym(RTLD_DEFAULT, "getpid"));
    MUST_HOLD(in_library < as_address(&engine));
    for (const CUdeviceptr holder : {table, engine.global("device_words")})
      MUST(cuMemcpyHtoD(holder, &in_library, sizeof in_library));
    engine.stage("graphs",
                 [&] { engine.put("graph", [&] { engine.launch("mix_table", out, in_library, 0); }); });
    engine.run_undescribed("graph");
    engine.show(out);
  });
  rlimit usual{};
  const rlimit unlimited{RLIM_INFINITY, RLIM_INFINITY};
  ASSERT_EQ(getrlimit(RLIMIT_STACK, &usual), 0);
  if (setrlimit(RLIMIT_STACK, &unlimited) != 0) GTEST_SKIP() << "The limit cannot be removed.";
  // A difference would take a third start to explain.
  EXPECT_THAT(starts.expect_captured().err,
              ::testing::AllOf(HasSubstr("restored start, in 2 starts"), Not(HasSubstr("warning"))));
  starts.expect_stages("restored");
  const start verified = starts.verify();
  EXPECT_EQ(verified.status, 0) << verified;
  EXPECT_EQ(setrlimit(RLIMIT_STACK, &usual), 0);
}

}  // namespace
}  // namespace medusa::testing
