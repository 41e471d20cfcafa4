#include "samples/llm/model/model.hpp"

#include "samples/llm/log.hpp"

namespace medusa::llm {

model open_model(const std::string& folder, const tiny_settings& tiny) {
  if (folder.empty()) return {"tiny", tiny_config(tiny), tiny_checkpoint(tiny)};
  if (!std::filesystem::is_directory(folder)) {
    fail("{} is not a folder. --model takes a downloaded model: config.json, tokenizer.json and safetensors",
         folder);
  }
  model opened{.name = std::filesystem::canonical(folder).filename(), .config = read_config(folder)};
  opened.weights = open_safetensors(folder);
  return opened;
}

tokenizer open_tokenizer(const std::string& folder) {
  if (folder.empty()) return tokenizer(byte_tokenizer());
  return tokenizer(read_tokenizer(std::filesystem::path(folder) / "tokenizer.json"));
}

}  // namespace medusa::llm
