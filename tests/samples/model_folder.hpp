// Writes small models as Hugging Face saves them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "samples/llm/model/checkpoint.hpp"
#include "samples/llm/model/json.hpp"
#include "tests/support/files.hpp"

namespace medusa::testing {

using llm::json;

struct test_tensor {
  std::vector<std::size_t> shape;
  std::vector<float> numbers;
};
using test_tensors = std::map<std::string, test_tensor>;

// Each number must be one that the format holds exactly.
[[nodiscard]] std::string to_bytes(const std::vector<float>& numbers, llm::number_format format);
[[nodiscard]] std::string safetensors_file(const test_tensors& tensors, llm::number_format format);

// Its sizes are no multiples of the kernels' tiles.
[[nodiscard]] json small_config(const std::string& model_type);
[[nodiscard]] test_tensors random_weights(const json& config);

// The 256 bytes, then the merges' results from 256 on, then <|im_start|> and <|im_end|>.
[[nodiscard]] json small_tokenizer(const std::vector<std::pair<std::string, std::string>>& merges = {});

struct model_folder : temporary_folder {
  explicit model_folder(const json& config, llm::number_format format = llm::number_format::bf16);
  void write(const std::string& name, const json& contents) const;
};

}  // namespace medusa::testing
