#include "samples/llm/model/tiny_model.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "samples/llm/kernels/arguments.hpp"
#include "samples/llm/log.hpp"

namespace medusa::llm {
namespace {

// Weights are uniform in mean +- spread. Attention is sharp enough, and counts for enough beside
// the embedding, that the output depends on the whole context and does not settle into a loop.
struct distribution {
  float mean = 0;
  float spread = 0;
};

distribution distribution_of(const tensor_id& id) {
  const auto is = [&](const char* part) { return id.name.find(part) != std::string::npos; };
  if (is("norm")) return {.mean = 1, .spread = 0.25};
  if (is("bias")) return {.spread = 0.25};
  if (is("embed_tokens")) return {.spread = 1};
  const float keeps_variance = std::sqrt(3.0F / static_cast<float>(id.columns));
  if (is("q_proj") || is("k_proj")) return {.spread = 2 * keeps_variance};
  return {.spread = is("o_proj") ? keeps_variance / 2 : keeps_variance};
}

class generator final : public checkpoint {
 public:
  explicit generator(unsigned seed) : seed_(seed) {}

  [[nodiscard]] number_format format_of(const tensor_id& /*id*/) const override {
    return number_format::bf16;
  }

  [[nodiscard]] std::string_view read(const tensor_id& id, std::string& storage) const override {
    const std::string key = fmt::format("{} {}", seed_, id.name);
    std::seed_seq seed(key.begin(), key.end());
    std::mt19937 random(seed);
    const distribution weights = distribution_of(id);
    storage.resize(2 * id.rows * std::max<std::size_t>(id.columns, 1));
    for (std::size_t i = 0; i < storage.size(); i += 2) {
      const float unit = static_cast<float>(random() >> 8) * 0x1p-23F - 1;
      const std::uint16_t bits = std::bit_cast<std::uint32_t>(weights.mean + weights.spread * unit) >> 16;
      std::memcpy(&storage[i], &bits, sizeof bits);
    }
    if (id.name == "lm_head.weight") {  // only printable characters get a logit other than 0
      std::fill_n(storage.data(), ' ' * 2 * id.columns, '\0');
      std::fill(storage.data() + ('~' + 1) * 2 * id.columns, storage.data() + storage.size(), '\0');
    }
    return storage;
  }

 private:
  unsigned seed_;
};

}  // namespace

model_config tiny_config(const tiny_settings& settings) {
  int heads = max_ranks;
  while (settings.width > heads * max_head_size) heads *= 2;
  const int unit = heads * linear_columns_per_load;
  if (settings.width % unit != 0) {
    fail("the built-in model's width must be a multiple of {}, and {} is not", unit, settings.width);
  }
  model_config config{.layers = settings.layers,
                      .width = settings.width,
                      .mlp_width = 2 * settings.width,
                      .heads = heads,
                      .kv_heads = heads / 4,
                      .head_size = settings.width / heads,
                      .vocabulary = 256,
                      .max_positions = 2048,
                      .qkv_bias = true};
  check_shape(config);
  return config;
}

std::unique_ptr<checkpoint> tiny_checkpoint(const tiny_settings& settings) {
  return std::make_unique<generator>(settings.seed);
}

}  // namespace medusa::llm
