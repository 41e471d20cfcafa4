// What the tests of the runtime API share.
#pragma once

#include "tests/contract/fixture.hpp"
#include "tests/emulator/runtime/kernels.hpp"

// The two APIs number their statuses alike.
#define RUNTIME_OK(call) OK(static_cast<CUresult>(call))

namespace medusa::testing {

// A zeroed word and a stream on device 0.
class runtime_test : public ::testing::Test {
 protected:
  void SetUp() override {
    RUNTIME_OK(cudaMalloc(reinterpret_cast<void**>(&word), sizeof *word));
    RUNTIME_OK(cudaMemset(word, 0, sizeof *word));
    RUNTIME_OK(cudaStreamCreate(&stream));
  }

  void TearDown() override {
    EXPECT_EQ(cudaStreamDestroy(stream), cudaSuccess);
    EXPECT_EQ(cudaFree(word), cudaSuccess);
    cudaGetLastError();
  }

  unsigned read() {
    unsigned value = 0;
    RUNTIME_OK(cudaMemcpy(&value, word, sizeof value, cudaMemcpyDeviceToHost));
    return value;
  }

  unsigned run(cudaGraphExec_t exec) {
    RUNTIME_OK(cudaGraphLaunch(exec, stream));
    return read();
  }

  cudaGraph_t capture_appends(std::initializer_list<unsigned> digits) {
    cudaGraph_t graph = nullptr;
    RUNTIME_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (const unsigned digit : digits) launch_append(word, digit, stream);
    RUNTIME_OK(cudaStreamEndCapture(stream, &graph));
    return graph;
  }

  static cudaGraphExec_t instantiate(cudaGraph_t graph) {
    cudaGraphExec_t exec = nullptr;
    RUNTIME_OK(cudaGraphInstantiate(&exec, graph));
    return exec;
  }

  unsigned* word = nullptr;
  cudaStream_t stream = nullptr;
};

}  // namespace medusa::testing
