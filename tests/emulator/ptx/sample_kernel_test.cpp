// The sample engine's kernels that make the greatest demands of the interpreter.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <iostream>

#include "samples/llm/kernels/arguments.hpp"
#include "tests/emulator/ptx/harness.hpp"

extern "C" const unsigned char ptx_model_image[];
extern "C" const unsigned char ptx_all_reduce_image[];

namespace medusa::testing {
namespace {

// Sums of these are exact in any order.
float small_integer(std::size_t i) { return static_cast<float>(i * i % 19) - 9; }

TEST(sample_kernel, multiplies_matrices) {
  constexpr unsigned tokens = 5;
  constexpr unsigned rows = 203;
  constexpr unsigned columns = 576;
  for (const unsigned tile : {1, 4, 8}) {
    machine gpu(ptx_model_image);
    const auto input = gpu.allocate<float>(tokens * columns);
    const auto weight = gpu.allocate<std::uint16_t>(rows * columns);
    const auto output = gpu.allocate<float>(tokens * rows);
    for (std::size_t i = 0; i < input.size(); ++i) input[i] = small_integer(i / 3);
    for (std::size_t i = 0; i < weight.size(); ++i)
      weight[i] = std::bit_cast<std::uint32_t>(small_integer(i)) >> 16;
    gpu.run(
        "linear_" + std::to_string(tile) + "_bf16",
        {{(tokens + tile - 1) / tile, (rows + 15) / 16, 1}, {llm::model_threads, 1, 1}},
        llm::linear_arguments{input.data(), weight.data(), nullptr, output.data(), tokens, rows, columns});
    for (std::size_t i = 0; i < output.size(); ++i) {
      float sum = 0;
      for (std::size_t k = 0; k < columns; ++k)
        sum += input[i / rows * columns + k] * small_integer(i % rows * columns + k);
      ASSERT_EQ(output[i], sum) << "element " << i << " with tiles of " << tile;
    }
  }
}

TEST(sample_kernel, reduces_between_eight_processes) {
  constexpr int ranks = llm::max_ranks;
  constexpr int packs = 1000;
  constexpr std::size_t count = 4 * packs;
  constexpr int calls = 20;
  machine gpu(ptx_all_reduce_image);
  llm::peer_buffers& inputs = gpu.allocate<llm::peer_buffers>(1)[0];
  llm::all_reduce_arguments arguments{.inputs = &inputs, .ranks = ranks, .packs = packs};
  const auto outputs = gpu.allocate<float>(ranks * calls * count);
  for (int rank = 0; rank < ranks; ++rank) {
    inputs.of_rank[rank] = gpu.allocate<float>(count).data();
    arguments.signals.of_rank[rank] =
        gpu.allocate<char>(sizeof(llm::rank_signals) + count * sizeof(float)).data();
  }
  const auto input_of = [](int rank, int call, std::size_t i) {
    return small_integer(i + rank * 100 + call);
  };
  const auto run_rank = [&](int rank) {
    arguments.rank = rank;
    for (int call = 0; call < calls; ++call) {
      for (std::size_t i = 0; i < count; ++i)
        static_cast<float*>(inputs.of_rank[rank])[i] = input_of(rank, call, i);
      arguments.output = &outputs[(rank * calls + call) * count];
      gpu.run(call % 2 == 0 ? "one_shot_fp32" : "two_shot_fp32", line(4, llm::all_reduce_threads), arguments);
    }
  };

  std::vector<pid_t> children;
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    children.push_back(child);
    if (child != 0) continue;
    alarm(300);  // a rank whose peer has failed would wait for ever
#ifdef __SANITIZE_THREAD__
    setenv("MEDUSA_EMULATOR_THREADS", "1", 1);  // ThreadSanitizer allows no new threads after a fork
#endif
    try {
      run_rank(rank);
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      _exit(1);
    }
    _exit(0);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    float sum = 0;
    for (int rank = 0; rank < ranks; ++rank)
      sum += input_of(rank, static_cast<int>(i / count % calls), i % count);
    ASSERT_EQ(outputs[i], sum) << "element " << i;
  }
}

}  // namespace
}  // namespace medusa::testing
