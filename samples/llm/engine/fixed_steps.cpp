#include "samples/llm/engine/fixed_steps.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace medusa::llm {
namespace {

constexpr int longest_prompt = 2;
constexpr int scored_tokens = 8;

}  // namespace

fixed_steps::fixed_steps(const engine_settings& settings, int vocabulary, int kv_blocks)
    : vocabulary_(vocabulary),
      table_width_(settings.table_width()),
      sequences_(std::min(settings.max_sequences(), kv_blocks)),
      prompt_length_(std::min({longest_prompt, settings.max_step_tokens() / sequences_, settings.context})),
      decode_position_(std::min(prompt_length_, settings.context - 1)) {}

step fixed_steps::prefill() const { return make_step(sequences_, 0, prompt_length_, 0); }

// Each batch size gets other tokens, so that what an earlier step left behind cannot pass for its result.
step fixed_steps::decode(int batch_size) const {
  return make_step(std::min(batch_size, sequences_), decode_position_, 1, batch_size);
}

std::vector<float> fixed_steps::log_probabilities(std::span<const float> logits, int sampled) const {
  const float largest = std::ranges::max(logits);
  float sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  const float log_total = largest + std::log(sum);

  const bool is_token = sampled >= 0 && sampled < vocabulary_;
  std::vector<float> scores{is_token ? logits[sampled] - log_total : -std::numeric_limits<float>::infinity()};
  for (int i = 0; i < scored_tokens; ++i) scores.push_back(logits[token(i, 0)] - log_total);
  return scores;
}

int fixed_steps::token(int sequence, int variant) const {
  return static_cast<int>((7919LL * (sequence + 1) + 104729LL * variant) % vocabulary_);
}

step fixed_steps::make_step(int sequences, int first_position, int length, int variant) const {
  step work;
  work.block_tables.resize(static_cast<std::size_t>(sequences) * table_width_);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    for (int position = first_position; position < first_position + length; ++position) {
      work.tokens.push_back(
          {.token = token(sequence, variant + position), .position = position, .sequence = sequence});
    }
    work.block_tables[static_cast<std::size_t>(sequence) * table_width_] = sequence;
    work.sampled_rows.push_back(static_cast<int>(work.tokens.size()) - 1);
  }
  return work;
}

}  // namespace medusa::llm
