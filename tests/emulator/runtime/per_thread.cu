#include "tests/emulator/runtime/kernels.hpp"

namespace medusa::testing {

static __global__ void add(unsigned* word, unsigned digit) { *word += digit; }

cudaGraph_t capture_in_per_thread_stream(unsigned* word, unsigned digit) {
  cudaGraph_t graph = nullptr;
  cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal);
  cudaMemsetAsync(word, 0, sizeof *word);
  add<<<1, 1>>>(word, digit);
  cudaStreamEndCapture(nullptr, &graph);
  return graph;
}

}  // namespace medusa::testing
