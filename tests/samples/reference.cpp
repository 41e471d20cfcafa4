#include "tests/samples/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace medusa::testing {

using numbers = reference_sequence::numbers;

reference_sequence::reference_sequence(const llm::model& source)
    : source_(source), config_(source.config), keys_(config_.layers), values_(config_.layers) {}

const std::vector<float>& reference_sequence::tensor(const std::string& name, std::size_t rows,
                                                     std::size_t columns) {
  std::vector<float>& found = tensors_[name];
  if (found.empty()) {
    std::string storage;
    const llm::tensor_id id{name, rows, columns};
    found = to_floats(source_.weights->read(id, storage), source_.weights->format_of(id));
  }
  return found;
}

numbers reference_sequence::linear(const std::string& name, const numbers& input, int rows, bool bias) {
  const float* weights = tensor(name + ".weight", rows, input.size()).data();
  numbers output(rows);
  for (int row = 0; row < rows; ++row) {
    const double start = bias ? tensor(name + ".bias", rows)[row] : 0.0;
    output[row] = std::inner_product(input.begin(), input.end(), weights + row * input.size(), start);
  }
  return output;
}

numbers reference_sequence::normalized(const std::string& name, numbers input) {
  const double mean_square =
      std::inner_product(input.begin(), input.end(), input.begin(), 0.0) / config_.width;
  const std::vector<float>& weights = tensor(name + ".weight", config_.width);
  for (int i = 0; i < config_.width; ++i)
    input[i] *= weights[i] / std::sqrt(mean_square + config_.norm_epsilon);
  return input;
}

numbers reference_sequence::rotated(numbers heads, std::size_t position) const {
  const int half = config_.head_size / 2;
  for (std::size_t head = 0; head < heads.size(); head += config_.head_size) {
    for (int i = 0; i < half; ++i) {
      const double angle = static_cast<double>(position) * std::pow(config_.rope_theta, -1.0 * i / half);
      const double low = heads[head + i];
      const double high = heads[head + half + i];
      heads[head + i] = low * std::cos(angle) - high * std::sin(angle);
      heads[head + half + i] = high * std::cos(angle) + low * std::sin(angle);
    }
  }
  return heads;
}

numbers reference_sequence::attention(int layer, const std::string& prefix, const numbers& input) {
  const int size = config_.head_size;
  const auto project = [&](const char* name, int heads) {
    return linear(prefix + name, input, heads * size, config_.qkv_bias);
  };
  const std::size_t position = keys_[layer].size();
  const numbers queries = rotated(project("q_proj", config_.heads), position);
  keys_[layer].push_back(rotated(project("k_proj", config_.kv_heads), position));
  values_[layer].push_back(project("v_proj", config_.kv_heads));

  numbers attended(queries.size());
  for (int head = 0; head < config_.heads; ++head) {
    const int shared = head / (config_.heads / config_.kv_heads) * size;
    const double* query = &queries[head * size];
    numbers weights;
    for (const numbers& key : keys_[layer]) {
      weights.push_back(
          std::exp(std::inner_product(query, query + size, &key[shared], 0.0) / std::sqrt(size)));
    }
    const double total = std::reduce(weights.begin(), weights.end());
    for (std::size_t past = 0; past <= position; ++past) {
      for (int i = 0; i < size; ++i) {
        attended[head * size + i] += weights[past] / total * values_[layer][past][shared + i];
      }
    }
  }
  return linear(prefix + "o_proj", attended, config_.width);
}

numbers reference_sequence::mlp(const std::string& prefix, const numbers& input) {
  const numbers gate = linear(prefix + "gate_proj", input, config_.mlp_width);
  numbers hidden = linear(prefix + "up_proj", input, config_.mlp_width);
  for (int i = 0; i < config_.mlp_width; ++i) hidden[i] *= gate[i] / (1 + std::exp(-gate[i]));
  return linear(prefix + "down_proj", hidden, config_.width);
}

numbers reference_sequence::append(int token) {
  const float* row =
      &tensor("model.embed_tokens.weight", config_.vocabulary, config_.width)[token * config_.width];
  numbers residual(row, row + config_.width);
  const auto add = [&](const numbers& update) {
    std::ranges::transform(residual, update, residual.begin(), std::plus());
  };
  for (int layer = 0; layer < config_.layers; ++layer) {
    const std::string prefix = "model.layers." + std::to_string(layer) + ".";
    add(attention(layer, prefix + "self_attn.", normalized(prefix + "input_layernorm", residual)));
    add(mlp(prefix + "mlp.", normalized(prefix + "post_attention_layernorm", residual)));
  }
  return linear(config_.tied_embeddings ? "model.embed_tokens" : "lm_head",
                normalized("model.norm", residual), config_.vocabulary);
}

}  // namespace medusa::testing
