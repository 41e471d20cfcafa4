// The launches that take a step from pinned inputs to pinned results.
#pragma once

#include <vector>

#include "samples/llm/driver.hpp"
#include "samples/llm/engine/settings.hpp"
#include "samples/llm/engine/step.hpp"
#include "samples/llm/engine/weights.hpp"
#include "samples/llm/parallel/all_reduce.hpp"

namespace medusa::llm {

class forward_pass {
 public:
  // `reducer` is null when there is one rank.
  forward_pass(const model_config& config, const model_shard& shard, const engine_settings& settings,
               const device_weights& weights, all_reduce* reducer, CUstream stream);

  [[nodiscard]] std::size_t workspace_bytes(const step& largest) const;
  [[nodiscard]] std::size_t kv_block_bytes() const;

  // Until this is called, only steps of padding can run.
  void allocate_kv_cache(int blocks);

  void write_inputs(const step& work);

  // The launches depend only on the sizes of `work`, so a graph of them serves any step of those sizes.
  void enqueue(const step& work, const device_buffer& workspace) const;

  // Waits for the stream, and returns the first `count` sampled tokens.
  [[nodiscard]] std::vector<int> read_results(std::size_t count) const;

  // The logits behind one of those tokens, which stay in the workspace until the next step.
  [[nodiscard]] std::vector<float> read_logits(const step& work, const device_buffer& workspace,
                                               std::size_t sample) const;

  [[nodiscard]] std::vector<buffer_description> buffers() const;

 private:
  struct activations;

  [[nodiscard]] activations lay_out(const step& work, CUdeviceptr workspace) const;
  void attention(const activations& a, int layer) const;
  void mlp(const activations& a, int layer) const;
  void sample(const activations& a) const;
  void normalize(const activations& a, const float* update, const float* weight,
                 const int* rows = nullptr) const;
  void linear(const matrix& weight, const float* input, float* output, int tokens) const;
  void project_to_update(const activations& a, const matrix& weight, const float* input) const;

  const model_config& config_;
  model_shard shard_;
  int table_width_;
  const device_weights& weights_;
  all_reduce* reducer_;
  CUstream stream_;

  owned_module module_;
  CUfunction embed_, linear_1_, linear_4_, linear_8_, norm_, rotate_, attend_, swiglu_, argmax_;

  std::size_t input_bytes_;
  std::size_t result_bytes_;
  pinned_buffer inputs_;
  pinned_buffer results_;
  device_buffer rotations_;
  device_buffer kv_cache_;  // [layer, keys then values, block]
};

}  // namespace medusa::llm
