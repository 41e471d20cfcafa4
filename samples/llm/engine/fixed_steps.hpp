// Steps with fixed tokens, whose results `medusa capture` compares between a normal and a restored start.
#pragma once

#include <span>
#include <vector>

#include "samples/llm/engine/settings.hpp"
#include "samples/llm/engine/step.hpp"

namespace medusa::llm {

// Each sequence has its own tokens and one KV block. The blocks need no clearing afterwards, because a
// request reads only the positions that it has written.
class fixed_steps {
 public:
  fixed_steps(const engine_settings& settings, int vocabulary, int kv_blocks);

  // Puts a short prompt of every sequence into the KV cache.
  [[nodiscard]] step prefill() const;

  // Adds a token to the prompts of as many sequences as the batch holds.
  [[nodiscard]] step decode(int batch_size) const;

  // The log-probabilities of a few fixed tokens, and of the sampled one. Unlike the sampled token itself,
  // that number hardly changes when rounding decides a tie.
  [[nodiscard]] std::vector<float> log_probabilities(std::span<const float> logits, int sampled) const;

 private:
  [[nodiscard]] int token(int sequence, int variant) const;
  [[nodiscard]] step make_step(int sequences, int first_position, int length, int variant) const;

  int vocabulary_;
  int table_width_;
  int sequences_;
  int prompt_length_;
  int decode_position_;
};

}  // namespace medusa::llm
