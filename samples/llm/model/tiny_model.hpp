// A model that needs no files: random weights from a seed, and one token for each byte.
#pragma once

#include <memory>

#include "samples/llm/model/checkpoint.hpp"
#include "samples/llm/model/config.hpp"

namespace medusa::llm {

struct tiny_settings {
  int layers = 2;
  int width = 128;
  unsigned seed = 0;
};

[[nodiscard]] model_config tiny_config(const tiny_settings& settings);
[[nodiscard]] std::unique_ptr<checkpoint> tiny_checkpoint(const tiny_settings& settings);

}  // namespace medusa::llm
