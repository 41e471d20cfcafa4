// A small stand-in for an inference engine, which the graph checks script. `medusa doctor --self-test` starts
// it without Medusa, under `medusa capture` and under `medusa run`, and compares what its graphs compute.
#pragma once

#include <array>
#include <deque>

#include "self_test/checks.hpp"

namespace medusa::self_test {

class engine : public workbench {
 public:
  static constexpr unsigned words = 64;  // in a buffer
  static constexpr std::size_t buffer_bytes = words * sizeof(unsigned);

  // What one check has made. Its result is what `out` holds after its graphs have run.
  struct part {
    std::string name;
    CUdeviceptr out = 0;
    std::vector<CUgraphExec> graphs;
    bool is_restored = false;
    std::function<void()> before_launches;
    std::function<void()> after_launches;
  };

  // Forks, so call it before CUDA is used. Both processes return, as ranks 0 and 1.
  void become_two_ranks();
  [[nodiscard]] int rank() const { return rank_; }
  // Gives these bytes to the other rank, and returns as many of its own.
  [[nodiscard]] std::string exchange(std::string_view bytes) const;
  // Returns false if the other rank has failed.
  [[nodiscard]] bool wait_for_other_rank() const;

  // Starts a new part, and makes `word` its output buffer.
  part& begin_part(std::string_view name);
  [[nodiscard]] part& current() { return parts_.back(); }
  // Launches the part's graphs twice, and returns its result as text.
  [[nodiscard]] std::string compute(part& which);

  // Runs `work` in a stage that is named after the part, unless the stage is restored.
  void stage(const std::function<void()>& work);
  // In a stage, these give the graph to Medusa and instantiate it.
  void put(CUgraph graph, unsigned long long flags = 0);
  void put(const std::function<void()>& work, unsigned long long flags = 0) { put(capture(work), flags); }

  // Allocates a buffer, and fills it with numbers that count up from `first`.
  CUdeviceptr buffer(unsigned first);
  void fill(CUdeviceptr address, unsigned first);

  // Launches one thread of a kernel.
  template <typename... Arguments>
  void call(CUfunction kernel, const Arguments&... arguments) {
    std::array<void*, sizeof...(Arguments)> pointers{const_cast<Arguments*>(&arguments)...};
    MUST_SUCCEED(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, pointers.data(), nullptr));
  }
  // Launches a kernel that mixes the words at `in` into the first word of the output.
  void fold(CUdeviceptr in, unsigned count = words) { call(function("fold"), word, in, count); }

 private:
  [[nodiscard]] std::string read_buffer(CUdeviceptr address);

  std::deque<part> parts_;
  int rank_ = 0;
  int socket_ = -1;  // to the other rank
  int child_ = -1;
};

// Throws with Medusa's message unless a call of its C API has succeeded.
void require_medusa(int status);

}  // namespace medusa::self_test
