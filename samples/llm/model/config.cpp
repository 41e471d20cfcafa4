#include "samples/llm/model/config.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "samples/llm/kernels/arguments.hpp"
#include "samples/llm/log.hpp"
#include "samples/llm/model/json.hpp"

namespace medusa::llm {
namespace {

void refuse_what_is_not_implemented(const json& file) {
  const std::string type = text_field(file, "model_type");
  if (type != "llama" && type != "qwen2") {
    fail("model_type \"{}\" is not implemented, only \"llama\" and \"qwen2\"", type);
  }
  const std::string activation = text_field(file, "hidden_act", "silu");
  if (activation != "silu") fail("hidden_act \"{}\" is not implemented, only \"silu\"", activation);
  for (const char* name : {"attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"}) {
    if (flag_field(file, name, false)) fail("{} is not implemented", name);
  }
  if (!field(file, "quantization_config").is_null()) {
    fail("quantization_config is not implemented: use a bf16, fp16 or fp32 checkpoint");
  }
}

// transformers 5 writes rope_parameters. Earlier versions write rope_theta and rope_scaling.
void read_rope(const json& file, model_config& config) {
  const char* name = field(file, "rope_scaling").is_null() ? "rope_parameters" : "rope_scaling";
  const json& rope = field(file, name).is_null() ? field(file, name) : object_field(file, name);
  config.rope_theta = positive_field(rope, "rope_theta", positive_field(file, "rope_theta", 10000));
  if (positive_field(rope, "partial_rotary_factor", positive_field(file, "partial_rotary_factor", 1)) != 1) {
    fail("partial_rotary_factor is not implemented");
  }
  const std::string type = text_field(rope, "rope_type", text_field(rope, "type", "default").c_str());
  if (type == "default") return;
  if (type != "llama3") fail("rope type \"{}\" is not implemented, only \"default\" and \"llama3\"", type);
  config.rope_scaling = {.factor = positive_field(rope, "factor"),
                         .low_frequency_factor = positive_field(rope, "low_freq_factor"),
                         .high_frequency_factor = positive_field(rope, "high_freq_factor"),
                         .original_positions = count_field(rope, "original_max_position_embeddings")};
  if (config.rope_scaling->high_frequency_factor <= config.rope_scaling->low_frequency_factor) {
    fail("high_freq_factor must be above low_freq_factor");
  }
}

void read_end_tokens(const json& file, model_config& config) {
  const json& ids = field(file, "eos_token_id");
  if (ids.is_null()) return;
  config.end_tokens.clear();
  for (const json& id : ids) {  // a number iterates as itself
    config.end_tokens.push_back(static_cast<int>(as_integer(id, "eos_token_id", 0, INT32_MAX)));
  }
}

model_config parse_config(const json& file) {
  refuse_what_is_not_implemented(file);
  model_config config;
  config.layers = count_field(file, "num_hidden_layers");
  config.width = count_field(file, "hidden_size");
  config.mlp_width = count_field(file, "intermediate_size");
  config.heads = count_field(file, "num_attention_heads");
  config.kv_heads = count_field(file, "num_key_value_heads", config.heads);
  config.head_size = count_field(file, "head_dim", config.width / config.heads);
  config.vocabulary = count_field(file, "vocab_size");
  config.max_positions = count_field(file, "max_position_embeddings", 2048);
  config.qkv_bias = text_field(file, "model_type") == "qwen2";
  config.tied_embeddings = flag_field(file, "tie_word_embeddings", false);
  config.norm_epsilon = positive_field(file, "rms_norm_eps", 1e-6);
  read_rope(file, config);
  read_end_tokens(file, config);
  check_shape(config);
  return config;
}

void check_size(const char* name, int value, int unit, int most) {
  if (value < unit || value > most) fail("{} is {}; the kernels take {} to {}", name, value, unit, most);
  if (value % unit != 0) fail("{} is {}; the kernels need a multiple of {}", name, value, unit);
}

double scale_frequency(double frequency, const llama3_scaling& scaling) {
  const double turns = scaling.original_positions * frequency / (2 * std::numbers::pi);
  const double span = scaling.high_frequency_factor - scaling.low_frequency_factor;
  const double kept = std::clamp((turns - scaling.low_frequency_factor) / span, 0.0, 1.0);
  return frequency * (kept + (1 - kept) / scaling.factor);
}

}  // namespace

model_config read_config(const std::filesystem::path& folder) {
  const auto path = folder / "config.json";
  model_config config = about(path.string(), [&] { return parse_config(read_object(path)); });
  const auto generation = folder / "generation_config.json";
  if (exists(generation)) {
    about(generation.string(), [&] { read_end_tokens(read_object(generation), config); });
  }
  return config;
}

void check_shape(const model_config& config) {
  // The upper limits keep every index in the kernels and every grid within its type.
  check_size("num_hidden_layers", config.layers, 1, 1024);
  check_size("hidden_size", config.width, linear_columns_per_load, 1 << 15);
  check_size("intermediate_size", config.mlp_width, linear_columns_per_load, 1 << 17);
  check_size("num_attention_heads", config.heads, 1, 256);
  check_size("head_dim", config.head_size, linear_columns_per_load, max_head_size);
  check_size("vocab_size", config.vocabulary, 1, 1 << 19);
  if (config.heads % config.kv_heads != 0) {
    fail("num_attention_heads ({}) is not a multiple of num_key_value_heads ({})", config.heads,
         config.kv_heads);
  }
}

model_shard shard_of(const model_config& config, int rank, int ranks) {
  if (config.heads % ranks != 0) {
    fail("the model's {} attention heads cannot be divided among {} ranks", config.heads, ranks);
  }
  if (config.kv_heads % ranks != 0 && ranks % config.kv_heads != 0) {
    fail("the model's {} KV heads can be neither divided among {} ranks nor copied evenly", config.kv_heads,
         ranks);
  }
  if (config.mlp_width % (ranks * linear_columns_per_load) != 0) {
    fail("the model's intermediate size {} cannot be divided among {} ranks in multiples of {}",
         config.mlp_width, ranks, linear_columns_per_load);
  }
  return {.heads = config.heads / ranks,
          .first_head = config.heads / ranks * rank,
          .kv_heads = std::max(1, config.kv_heads / ranks),
          .first_kv_head = config.kv_heads * rank / ranks,
          .mlp_width = config.mlp_width / ranks,
          .first_mlp_column = config.mlp_width / ranks * rank};
}

std::string describe(const model_config& config) {
  std::string text = fmt::format(
      "layers={} width={} mlp={} heads={} kv_heads={} head_size={} vocabulary={} qkv_bias={} tied={} "
      "epsilon={} theta={}",
      config.layers, config.width, config.mlp_width, config.heads, config.kv_heads, config.head_size,
      config.vocabulary, config.qkv_bias, config.tied_embeddings, config.norm_epsilon, config.rope_theta);
  if (const auto& scaling = config.rope_scaling) {
    text += fmt::format(" llama3={},{},{},{}", scaling->factor, scaling->low_frequency_factor,
                        scaling->high_frequency_factor, scaling->original_positions);
  }
  return text;
}

std::vector<float> rotation_table(const model_config& config, int positions) {
  std::vector<float> frequencies;
  for (int i = 0; i < config.head_size; i += 2) {
    double frequency = std::pow(config.rope_theta, -1.0 * i / config.head_size);
    if (config.rope_scaling) frequency = scale_frequency(frequency, *config.rope_scaling);
    frequencies.push_back(static_cast<float>(frequency));
  }
  std::vector<float> table;
  for (int position = 0; position < positions; ++position) {
    for (const float frequency : frequencies) {
      const float angle = static_cast<float>(position) * frequency;  // in fp32, as in training
      table.push_back(std::cos(angle));
      table.push_back(std::sin(angle));
    }
  }
  return table;
}

}  // namespace medusa::llm
