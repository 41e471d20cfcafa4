// The input of one forward pass.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "samples/llm/kernels/arguments.hpp"

namespace medusa::llm {

struct step {
  std::vector<token_input> tokens;
  std::vector<int> block_tables;  // [sequence, table width]
  std::vector<int> sampled_rows;  // the tokens whose successors are wanted

  // Whether each token is the newest of its sequence, which is what a decode graph computes.
  [[nodiscard]] bool only_decodes() const { return sampled_rows.size() == tokens.size(); }
};

// Adds tokens that touch no KV block. `work` is empty or only decodes.
[[nodiscard]] step padded(step work, int tokens, int sequences, int table_width);

[[nodiscard]] std::string to_bytes(const step& work);
[[nodiscard]] step step_from(std::string_view bytes);

}  // namespace medusa::llm
