// A model as the host sees it.
#pragma once

#include <memory>
#include <string>

#include "samples/llm/model/checkpoint.hpp"
#include "samples/llm/model/config.hpp"
#include "samples/llm/model/tiny_model.hpp"
#include "samples/llm/model/tokenizer.hpp"

namespace medusa::llm {

struct model {
  std::string name;
  model_config config;
  std::unique_ptr<checkpoint> weights;
};

// An empty `folder` means the built-in model.
[[nodiscard]] model open_model(const std::string& folder, const tiny_settings& tiny);
[[nodiscard]] tokenizer open_tokenizer(const std::string& folder);

}  // namespace medusa::llm
