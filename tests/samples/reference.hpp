// A Llama forward pass on the host, in doubles, a token at a time, for comparison with the kernels.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "samples/llm/model/model.hpp"

namespace medusa::testing {

class reference_sequence {
 public:
  using numbers = std::vector<double>;

  explicit reference_sequence(const llm::model& source);

  // Appends a token, and returns the logits of the next.
  numbers append(int token);

 private:
  const std::vector<float>& tensor(const std::string& name, std::size_t rows, std::size_t columns = 0);
  numbers linear(const std::string& name, const numbers& input, int rows, bool bias = false);
  numbers normalized(const std::string& name, numbers input);
  [[nodiscard]] numbers rotated(numbers heads, std::size_t position) const;
  numbers attention(int layer, const std::string& prefix, const numbers& input);
  numbers mlp(const std::string& prefix, const numbers& input);

  const llm::model& source_;
  const llm::model_config& config_;
  std::map<std::string, std::vector<float>> tensors_;
  std::vector<std::vector<numbers>> keys_;  // [layer, position]
  std::vector<std::vector<numbers>> values_;
};

}  // namespace medusa::testing
