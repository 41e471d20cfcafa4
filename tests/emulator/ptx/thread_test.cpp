// Threads that depend on their place in the grid, or on each other.
#include <gmock/gmock.h>
#include <unistd.h>

#include <cfenv>
#include <numeric>
#include <thread>

#include "tests/emulator/ptx/harness.hpp"

extern "C" const unsigned char ptx_kernels_image[];

namespace medusa::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

template <class T>
std::vector<T> copy_of(std::span<T> values) {
  return {values.begin(), values.end()};
}

class kernel : public ::testing::Test {
 protected:
  machine gpu{ptx_kernels_image};
};

TEST_F(kernel, uses_global_constant_and_managed_variables) {
  gpu.run("use_variables", {});
  EXPECT_EQ(*static_cast<int*>(gpu.variable("total")), 9);
  EXPECT_EQ(static_cast<int*>(gpu.variable("primes"))[2], 6);
  for (const ptx::variable_info& variable : gpu.module().variables()) {
    EXPECT_EQ(variable.constant, variable.name == "scale") << variable.name;
    EXPECT_EQ(variable.managed, variable.name == "total") << variable.name;
  }
}

TEST_F(kernel, meets_at_the_grid_barrier_only_in_a_cooperative_launch) {
  shape size = line(7, 40);
  std::vector<int> expected(std::size_t{7} * 40);
  std::iota(expected.begin(), expected.end(), 0);
  const auto values = gpu.upload(expected);
  EXPECT_EQ(fault_of([&] { gpu.run("rotate_blocks", size, values.data(), 3); }).kind(),
            ptx::fault_kind::trap);

  size.is_cooperative = true;
  gpu.run("rotate_blocks", size, values.data(), 3);
  std::ranges::rotate(expected, expected.begin() + std::ptrdiff_t{3} * 40);
  EXPECT_EQ(copy_of(values), expected);
}

TEST_F(kernel, reads_padded_parameters_by_index_and_by_address) {
  struct alignas(16) arguments {
    char small;
    int table[6];
  };
  const auto out = gpu.allocate<int>(3);
  gpu.run("use_parameters", line(1, 3), char{1}, arguments{2, {10, 20, 30, 40, 50, 60}}, short{-100},
          out.data());
  EXPECT_THAT(copy_of(out), ElementsAre(13 - 6000, 23 - 5000, 33 - 4000));
}

TEST_F(kernel, runs_every_thread_of_a_three_dimensional_grid_once) {
  const auto cells = gpu.allocate<unsigned>(7 * 5 * 3 * 9 * 4 * 2);
  gpu.run("visit", {{7, 5, 3}, {9, 4, 2}}, cells.data());
  EXPECT_THAT(copy_of(cells), Each(1));
}

TEST_F(kernel, knows_its_place_in_a_cluster) {
  EXPECT_THAT(gpu.kernel("describe_cluster").required_cluster, ElementsAre(2, 3, 1));
  const auto out = gpu.allocate<std::array<unsigned, 4>>(4 * 6);
  gpu.run("describe_cluster", {.grid = {4, 6, 1}, .cluster = {2, 3, 1}}, out.data());
  for (unsigned y = 0; y < 6; ++y) {
    for (unsigned x = 0; x < 4; ++x) {
      const unsigned rank = y % 3 * 2 + x % 2;
      EXPECT_THAT(out[y * 4 + x], ElementsAre(y / 3 * 2 + x / 2, rank, rank, 6));
    }
  }
}

TEST_F(kernel, shuffles_votes_matches_and_reduces) {
  const auto in = gpu.allocate<unsigned>(32);
  for (unsigned lane = 0; lane < 32; ++lane) in[lane] = lane * lane * 37 % 101;
  const auto out = gpu.allocate<std::array<unsigned, 32>>(9);
  gpu.run("exchange", line(1, 32), in.data(), out.data());
  for (unsigned lane = 0; lane < 32; ++lane) {
    unsigned odd = 0;
    unsigned peers = 0;
    unsigned sum = 0;
    unsigned largest = 0;
    for (unsigned other = 0; other < 32; ++other) {
      odd |= in[other] % 2 << other;
      if (other % 4 == 0) largest = std::max(largest, in[other]);
      if (in[other] % 3 != in[lane] % 3) continue;
      peers |= 1U << other;
      sum += in[other];
    }
    const unsigned expected[] = {in[lane * 7 % 32],
                                 in[lane % 8 < 3 ? lane : lane - 3],
                                 in[lane % 16 < 11 ? lane + 5 : lane],
                                 in[lane ^ 9],
                                 odd,
                                 6,
                                 peers,
                                 sum,
                                 lane % 4 == 0 ? largest + 8 : 0};
    for (std::size_t i = 0; i < out.size(); ++i)
      EXPECT_EQ(out[i][lane], expected[i]) << i << " of lane " << lane;
  }
}

TEST_F(kernel, synchronises_a_diverged_warp) {
  const auto values = gpu.allocate<int>(32);
  std::iota(values.begin(), values.end(), 1);
  gpu.run("swap_halves", line(1, 32), values.data());
  for (int i = 0; i < 32; ++i) EXPECT_EQ(values[i], i < 16 ? i + 17 : 15 - i);
}

TEST_F(kernel, passes_barriers_after_some_threads_have_left) {
  constexpr unsigned count = 150;
  const auto values = gpu.allocate<int>(9 * count);
  std::iota(values.begin(), values.end(), -300);
  std::vector<int> expected = copy_of(values);
  for (auto row = expected.begin(); row != expected.end(); row += count)
    std::partial_sum(row, row + count, row);
  gpu.run("scan", {{9, 1, 1}, {256, 1, 1}, count * sizeof(int)}, values.data(), count);
  EXPECT_EQ(copy_of(values), expected);
}

TEST_F(kernel, votes_at_a_barrier) {
  const auto out = gpu.allocate<int>(100);
  gpu.run("vote_in_block", line(1, 100), out.data());
  EXPECT_THAT(copy_of(out), Each(3401));
}

TEST_F(kernel, hands_over_at_a_named_barrier) {
  const auto out = gpu.allocate<int>(32);
  gpu.run("hand_over", line(1, 96), out.data());
  for (int i = 0; i < 32; ++i) EXPECT_EQ(out[i], 63 - i);
}

TEST_F(kernel, loses_no_atomic_update) {
  constexpr unsigned threads = 300 * 100;
  const auto words = gpu.allocate<unsigned>(5);
  const auto wide = gpu.allocate<std::uint64_t>(1);
  const auto single = gpu.allocate<float>(1);
  const auto pair = gpu.allocate<std::uint16_t>(2);
  gpu.run("update", line(300, 100), words.data(), wide.data(), single.data(), pair.data());
  EXPECT_THAT(copy_of(words), ElementsAre(threads, 1 - threads, 0xfffff, threads % 7, 7 - threads % 7));
  EXPECT_EQ(wide[0], std::uint64_t{threads - 1} << 33);
  EXPECT_EQ(single[0], threads * 0.5F);
  EXPECT_THAT(copy_of(pair), ElementsAre(0x5640, 0x5a40));  // 100 and 200
}

TEST_F(kernel, shares_a_lock_between_lanes_warps_and_blocks) {
  const auto words = gpu.allocate<unsigned>(2);
  gpu.run("count_under_lock", line(6, 70), &words[0], &words[1]);
  EXPECT_THAT(copy_of(words), ElementsAre(0, 6 * 70));
}

TEST_F(kernel, waits_for_later_lanes_warps_and_blocks) {
  const auto turn = gpu.allocate<unsigned>(1);
  gpu.run("count_down", line(12, 40), turn.data());
  EXPECT_EQ(turn[0], 12 * 40);
}

TEST_F(kernel, waits_for_a_later_block_without_seeming_to_spin) {
  const auto word = gpu.allocate<std::uint64_t>(1);
  gpu.run("wait_noisily", line(4, 1), word.data());
  EXPECT_EQ(word[0] % 2, 1);
}

TEST_F(kernel, waits_for_a_launch_on_another_thread) {
  const auto ball = gpu.allocate<unsigned>(1);
  std::thread partner([&] { gpu.run("answer", {}, ball.data(), 1U, 200U); });
  gpu.run("answer", {}, ball.data(), 0U, 200U);
  partner.join();
  EXPECT_EQ(ball[0], 400);
}

TEST_F(kernel, stops_spinning_when_it_is_cancelled) {
  const auto ball = gpu.allocate<unsigned>(1);
  std::thread canceller([&] {
    while (std::atomic_ref(ball[0]) == 0) std::this_thread::yield();
    gpu.cancel = true;
  });
  const ptx::fault raised = fault_of([&] { gpu.run("answer", {}, ball.data(), 0U, 2U); });
  canceller.join();
  EXPECT_EQ(raised.kind(), ptx::fault_kind::cancelled);
}

TEST_F(kernel, prints) {
  const auto word = gpu.upload<char>({'h', 'i', '\0'});
  ::testing::internal::CaptureStdout();
  gpu.run("print", line(1, 2), word.data());
  EXPECT_EQ(::testing::internal::GetCapturedStdout(),
            "0 hi  1.50 1099511627776 0xff z 100%\n-1 hi  1.50 1099511627776 0xff z 100%\n");
}

TEST_F(kernel, reports_a_failed_assertion) {
  gpu.run("check_small", line(1, 64), 64U);
  const ptx::fault raised = fault_of([&] { gpu.run("check_small", line(1, 64), 40U); });
  EXPECT_EQ(raised.kind(), ptx::fault_kind::assertion);
  EXPECT_THAT(raised.what(), HasSubstr("thread (40,0,0)"));
  EXPECT_THAT(raised.what(), HasSubstr("`threadIdx.x < limit`"));
}

TEST(launch, ignores_and_keeps_the_rounding_mode_of_its_thread) {
  machine gpu(kernel_text("add.f32 %r0, 0f3F800000, 0f00800000; st.u32 [%data], %r0;"));
  const auto sum = gpu.allocate<float>(1);
  std::fesetround(FE_UPWARD);
  gpu.run("k", {}, sum.data());
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(sum[0], 1.0F);
}

TEST(launch, reads_a_function_parameter_through_its_address) {
  machine gpu(kernel_text(R"(
    .param .b32 given[2]; .param .b32 got;
    st.param.b32 [given+4], 42; call (got), second, (given);
    ld.param.b32 %r0, [got]; st.u32 [%data], %r0;)",
                          R"(.func (.param .b32 result) second(.param .b32 pair[2]) {
    .reg .b64 %at; .reg .b32 %r;
    mov.b64 %at, pair; ld.param.b32 %r, [%at+4]; st.param.b32 [result], %r; })"));
  const auto out = gpu.allocate<int>(1);
  gpu.run("k", {}, out.data());
  EXPECT_EQ(out[0], 42);
}

// The setting is read at a process's first launch.
TEST(launch, refuses_a_bad_thread_count) {
  ::testing::GTEST_FLAG(death_test_style) = "threadsafe";
  const machine gpu(kernel_text(""));
  const auto launch_with = [&](const char* count) {
    const setting threads("MEDUSA_EMULATOR_THREADS", count);
    try {
      gpu.run("k", {}, nullptr);
    } catch (const std::invalid_argument& error) {
      std::fputs(error.what(), stderr);
      _exit(1);
    }
    _exit(0);
  };
  for (const char* count : {"0", "two", "2x", "-1", "5000"}) {
    EXPECT_EXIT(launch_with(count), ::testing::ExitedWithCode(1),
                "MEDUSA_EMULATOR_THREADS is .* not a number");
  }
}

TEST(launch, refuses_a_shape_that_no_gpu_runs) {
  const machine gpu(kernel_text(""));
  EXPECT_THROW(gpu.run("k", line(0, 1), nullptr), std::invalid_argument);
  EXPECT_THROW(gpu.run("k", line(1, 1025), nullptr), std::invalid_argument);
}

TEST(launch, branches_by_index) {
  machine gpu(kernel_text(R"(
    mov.u32 %r0, %tid.x; mad.wide.u32 %data, %r0, 4, %data;
    targets: .branchtargets second, first, second;
    brx.idx %r0, targets;
    first: st.u32 [%data], 10; ret;
    second: st.u32 [%data], 20;)"));
  const auto out = gpu.allocate<int>(4);
  gpu.run("k", line(1, 3), out.data());
  EXPECT_THAT(copy_of(out), ElementsAre(20, 10, 20, 0));
  EXPECT_THAT(fault_of([&] { gpu.run("k", line(1, 4), out.data()); }).what(), HasSubstr("no target 3"));
}

}  // namespace
}  // namespace medusa::testing
