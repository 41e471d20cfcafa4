#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "samples/llm/kernels/arguments.hpp"

namespace medusa::llm {

struct engine_settings {
  std::vector<int> batch_sizes;  // those that get a decode graph, in ascending order
  int profile_tokens = 2048;
  int context = 2048;  // the most tokens of a prompt and its completion
  double memory_fraction = 0.9;
  bool eager = false;
  bool async_load = false;
  std::string all_reduce = "custom";
  std::size_t two_shot_bytes = 256 << 10;

  [[nodiscard]] int max_sequences() const { return batch_sizes.back(); }
  [[nodiscard]] int max_step_tokens() const { return std::max(profile_tokens, max_sequences()); }
  [[nodiscard]] int table_width() const { return (context + kv_block_tokens - 1) / kv_block_tokens; }
};

}  // namespace medusa::llm
