// Prints how fast the sample engine's bf16 matrix kernels run, at the sizes of SmolLM2-135M.
#include <chrono>
#include <cstdio>
#include <ctime>
#include <exception>

#include "samples/llm/kernels/arguments.hpp"
#include "tests/emulator/ptx/harness.hpp"

extern "C" const unsigned char ptx_model_image[];

namespace {

using namespace medusa;

void measure(unsigned tokens, unsigned rows, unsigned columns) {
  testing::machine gpu(ptx_model_image);
  const std::size_t weights = std::size_t{rows} * columns;
  const llm::linear_arguments arguments{
      .input = gpu.upload(std::vector<float>(tokens * columns, 0.5F)).data(),
      .weight = gpu.upload(std::vector<std::uint16_t>(weights, 0x3e80)).data(),
      .output = gpu.allocate<float>(tokens * rows).data(),
      .tokens = static_cast<int>(tokens),
      .rows = static_cast<int>(rows),
      .columns = static_cast<int>(columns)};
  const testing::shape size{{1, rows / (llm::model_warps * llm::linear_rows_per_warp), 1},
                            {llm::model_threads, 1, 1}};
  const std::string kernel = "linear_" + std::to_string(tokens) + "_bf16";
  gpu.run(kernel, size, arguments);

  const std::size_t repeats = 200'000'000 / weights / tokens + 1;
  const std::clock_t used_before = std::clock();
  const auto started = std::chrono::steady_clock::now();
  for (std::size_t i = 0; i < repeats; ++i) gpu.run(kernel, size, arguments);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
  const double used = static_cast<double>(std::clock() - used_before) / CLOCKS_PER_SEC;
  const double millions = static_cast<double>(repeats * weights * tokens) / 1e6;
  std::printf("%u x %5u x %4u: %6.0f million products a second, %6.0f a processor second\n", tokens, rows,
              columns, millions / elapsed.count(), millions / used);
}

}  // namespace

int main() try {
  measure(1, 576, 576);
  measure(1, 3072, 576);
  measure(1, 576, 1536);
  measure(1, 49152, 576);
  measure(8, 3072, 576);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
