// The shape of a Llama or Qwen2 model.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace medusa::llm {

// Llama 3.1 slows its low rotary frequencies down.
struct llama3_scaling {
  double factor = 1;
  double low_frequency_factor = 1;
  double high_frequency_factor = 1;
  int original_positions = 0;
};

struct model_config {
  int layers = 0;
  int width = 0;
  int mlp_width = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int vocabulary = 0;
  int max_positions = 0;
  bool qkv_bias = false;
  bool tied_embeddings = false;
  double norm_epsilon = 1e-6;
  double rope_theta = 10000;
  std::optional<llama3_scaling> rope_scaling;
  std::vector<int> end_tokens;
};

// The part of each layer that one rank computes.
struct model_shard {
  int heads = 0;
  int first_head = 0;
  int kv_heads = 0;
  int first_kv_head = 0;
  int mlp_width = 0;
  int first_mlp_column = 0;
};

// Reads config.json, and generation_config.json if the folder has one.
[[nodiscard]] model_config read_config(const std::filesystem::path& folder);

// Both throw if the kernels cannot run that shape.
void check_shape(const model_config& config);
[[nodiscard]] model_shard shard_of(const model_config& config, int rank, int ranks);

// Every setting that the forward pass depends on, as text.
[[nodiscard]] std::string describe(const model_config& config);

// The cosine and sine of each rotary angle: [position, head_size / 2, 2].
[[nodiscard]] std::vector<float> rotation_table(const model_config& config, int positions);

}  // namespace medusa::llm
