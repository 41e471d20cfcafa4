#include "tests/samples/model_folder.hpp"

#include <bit>
#include <cmath>
#include <random>

#include "samples/llm/model/text.hpp"

namespace medusa::testing {

using llm::number_format;

std::string to_bytes(const std::vector<float>& numbers, number_format format) {
  std::string bytes;
  for (const float number : numbers) {
    auto bits = std::bit_cast<std::uint32_t>(number);
    if (format == number_format::bf16) bits >>= 16;
    if (format == number_format::fp16 && number != 0) {
      bits = (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10));
    }
    bytes.append(reinterpret_cast<const char*>(&bits), size_of(format));
  }
  return bytes;
}

std::string safetensors_file(const test_tensors& tensors, number_format format) {
  const char* type = format == number_format::fp32 ? "F32" : (format == number_format::fp16 ? "F16" : "BF16");
  json header = {{"__metadata__", {{"format", "pt"}}}};
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const std::size_t begin = data.size();
    data += to_bytes(tensor.numbers, format);
    header[name] = {{"dtype", type}, {"shape", tensor.shape}, {"data_offsets", {begin, data.size()}}};
  }
  const std::string text = header.dump();
  const std::uint64_t size = text.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + text + data;
}

json small_config(const std::string& model_type) {
  return {{"model_type", model_type}, {"num_hidden_layers", 2},   {"hidden_size", 40},
          {"intermediate_size", 272}, {"num_attention_heads", 6}, {"num_key_value_heads", 2},
          {"head_dim", 24},           {"vocab_size", 259},        {"rms_norm_eps", 1e-5}};
}

test_tensors random_weights(const json& config) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  test_tensors tensors;
  const auto add = [&](const std::string& name, std::size_t rows, std::size_t columns = 0) {
    test_tensor& tensor = tensors[name];
    tensor.shape = columns == 0 ? std::vector{rows} : std::vector{rows, columns};
    tensor.numbers.resize(rows * std::max<std::size_t>(columns, 1));
    const float unit = columns > 100 ? 0x1p-9F : 0x1p-7F;
    const float mean = name.ends_with("norm.weight") ? 1 : 0;
    for (float& number : tensor.numbers) number = mean + unit * (static_cast<float>(random() % 129) - 64);
  };
  const auto size = [&](const char* name) { return config.at(name).get<std::size_t>(); };
  const std::size_t width = size("hidden_size");
  const std::size_t queries = size("num_attention_heads") * size("head_dim");
  const std::size_t keys = size("num_key_value_heads") * size("head_dim");

  add("model.embed_tokens.weight", size("vocab_size"), width);
  add("model.norm.weight", width);
  if (!config.value("tie_word_embeddings", false)) add("lm_head.weight", size("vocab_size"), width);
  for (std::size_t layer = 0; layer < size("num_hidden_layers"); ++layer) {
    const std::string prefix = "model.layers." + std::to_string(layer) + ".";
    for (const auto& [name, rows] : {std::pair{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}}) {
      add(prefix + "self_attn." + name + ".weight", rows, width);
      if (config.at("model_type") == "qwen2") add(prefix + "self_attn." + name + ".bias", rows);
    }
    add(prefix + "self_attn.o_proj.weight", width, queries);
    add(prefix + "input_layernorm.weight", width);
    add(prefix + "post_attention_layernorm.weight", width);
    add(prefix + "mlp.gate_proj.weight", size("intermediate_size"), width);
    add(prefix + "mlp.up_proj.weight", size("intermediate_size"), width);
    add(prefix + "mlp.down_proj.weight", width, size("intermediate_size"));
  }
  return tensors;
}

json small_tokenizer(const std::vector<std::pair<std::string, std::string>>& merges) {
  json file = llm::parse_object(R"({
      "model": {"type": "BPE", "vocab": {}, "merges": []},
      "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true}})");
  int id = 0;
  for (; id < 256; ++id) file["model"]["vocab"][llm::spell_byte(id)] = id;
  for (const auto& [left, right] : merges) {
    file["model"]["vocab"][left + right] = id++;
    file["model"]["merges"].push_back(json::array({left, right}));
  }
  for (const char* text : {"<|im_start|>", "<|im_end|>"}) {
    file["added_tokens"].push_back({{"id", id++}, {"content", text}, {"special", true}});
  }
  return file;
}

model_folder::model_folder(const json& config, number_format format) {
  write("config.json", config);
  write("tokenizer.json", small_tokenizer());
  write_file(*this / "model.safetensors", safetensors_file(random_weights(config), format));
}

void model_folder::write(const std::string& name, const json& contents) const {
  write_file(*this / name, contents.dump());
}

}  // namespace medusa::testing
