// A made-up model: its buffers, and the launches of each of its graphs.
#pragma once

#include <cstdint>
#include <vector>

#include "benchmarks/gpu.hpp"
#include "benchmarks/workload.hpp"

namespace medusa::bench {

// A chain of launches, ready for the driver. `nodes` points into the other two.
struct launches {
  std::vector<CUDA_KERNEL_NODE_PARAMS> nodes;
  std::vector<void*> parameters;
  std::vector<std::uint64_t> words;
};

[[nodiscard]] CUgraph capture(const launches& chain, CUstream stream);

class model {
 public:
  explicit model(const workload& work);

  [[nodiscard]] launches launches_of(int graph) const;
  // Runs a graph, and returns what its kernels summed up.
  [[nodiscard]] std::uint64_t result_of(CUgraphExec exec, CUstream stream) const;
  // Medusa opens the archive in this call.
  [[nodiscard]] double first_allocation_seconds() const { return first_allocation_seconds_; }

 private:
  struct site;
  [[nodiscard]] std::uint64_t field(const site& at, std::uint64_t word) const;
  [[nodiscard]] std::uint64_t garbage(const site& at, std::uint64_t word) const;
  [[nodiscard]] std::uint64_t activation(const site& at, std::uint64_t number) const;

  workload work_;
  double first_allocation_seconds_ = 0;
  std::vector<CUfunction> functions_;
  CUdeviceptr sum_ = 0;
  CUdeviceptr activations_ = 0;
  std::vector<CUdeviceptr> weights_;
  std::vector<char> heap_;
};

}  // namespace medusa::bench
