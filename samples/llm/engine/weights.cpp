#include "samples/llm/engine/weights.hpp"

#include "samples/llm/log.hpp"

namespace medusa::llm {

device_weights::device_weights(const model& source, const model_shard& shard) : source_(source) {
  const model_config& config = source.config;
  const slice table = whole("model.embed_tokens.weight", config.vocabulary, config.width);
  format = source.weights->format_of(table.tensor);
  embeddings = add({table});
  for (int layer = 0; layer < config.layers; ++layer) {
    layers.push_back(add_layer(fmt::format("model.layers.{}.", layer), shard));
  }
  final_norm = add_vector({whole("model.norm.weight", config.width)});
  output =
      config.tied_embeddings ? embeddings : add({whole("lm_head.weight", config.vocabulary, config.width)});
}

device_weights::slice device_weights::whole(const std::string& name, int rows, int columns) {
  return {{name, static_cast<std::size_t>(rows), static_cast<std::size_t>(columns)}, {0, rows}, {0, columns}};
}

// A rank has some rows of the first matrix of attention and of the MLP, and the matching columns of
// the second. So each half of a layer ends in one all-reduce.
layer_weights device_weights::add_layer(const std::string& prefix, const model_shard& shard) {
  const model_config& config = source_.config;
  const int query_width = config.heads * config.head_size;
  const int kv_width = config.kv_heads * config.head_size;
  const range queries = {shard.first_head * config.head_size, shard.heads * config.head_size};
  const range keys = {shard.first_kv_head * config.head_size, shard.kv_heads * config.head_size};
  const range hidden = {shard.first_mlp_column, shard.mlp_width};

  const auto rows_of = [&](const std::string& name, int rows, int columns, range part) {
    slice cut = whole(prefix + name, rows, columns);
    cut.rows = part;
    return cut;
  };
  const auto columns_of = [&](const std::string& name, int columns, range part) {
    slice cut = whole(prefix + name, config.width, columns);
    cut.columns = part;
    return cut;
  };
  const auto qkv = [&](const std::string& kind, int columns) {
    return std::vector{rows_of("self_attn.q_proj." + kind, query_width, columns, queries),
                       rows_of("self_attn.k_proj." + kind, kv_width, columns, keys),
                       rows_of("self_attn.v_proj." + kind, kv_width, columns, keys)};
  };

  layer_weights layer{
      .attention_norm = add_vector({whole(prefix + "input_layernorm.weight", config.width)}),
      .qkv = add(qkv("weight", config.width)),
      .attention_output = add({columns_of("self_attn.o_proj.weight", query_width, queries)}),
      .mlp_norm = add_vector({whole(prefix + "post_attention_layernorm.weight", config.width)}),
      .gate_up = add({rows_of("mlp.gate_proj.weight", config.mlp_width, config.width, hidden),
                      rows_of("mlp.up_proj.weight", config.mlp_width, config.width, hidden)}),
      .down = add({columns_of("mlp.down_proj.weight", config.mlp_width, hidden)})};
  if (config.qkv_bias) layer.qkv.bias = add_vector(qkv("bias", 0));
  return layer;
}

matrix device_weights::add(std::vector<slice> slices) {
  matrix added{.columns = slices.front().columns.count};
  for (const slice& part : slices) {
    const number_format stored = source_.weights->format_of(part.tensor);
    if (added.columns != 0 && stored != format) {
      fail("{} is {} and the embeddings are {}, but all matrices must have one format", part.tensor.name,
           name_of(stored), name_of(format));
    }
    added.rows += part.rows.count;
  }
  const std::size_t row_bytes = added.columns == 0 ? sizeof(float) : added.columns * size_of(format);
  stacks_.push_back({device_buffer(added.rows * row_bytes), std::move(slices)});
  added.numbers = stacks_.back().memory.as<void>();
  return added;
}

const float* device_weights::add_vector(std::vector<slice> slices) {
  return static_cast<const float*>(add(std::move(slices)).numbers);
}

std::string_view device_weights::read(const slice& part, std::string& storage) const {
  const std::string_view all = source_.weights->read(part.tensor, storage);
  const std::size_t stride = all.size() / part.tensor.rows;
  const std::string_view rows = all.substr(part.rows.first * stride, part.rows.count * stride);
  if (part.tensor.columns == 0) {
    const std::vector<float> numbers = to_floats(rows, source_.weights->format_of(part.tensor));
    return storage.assign(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(float));
  }
  if (std::cmp_equal(part.columns.count, part.tensor.columns)) return rows;
  std::string cut;
  for (std::size_t row = 0; row < rows.size(); row += stride) {
    cut += rows.substr(row + part.columns.first * size_of(format), part.columns.count * size_of(format));
  }
  return storage = std::move(cut);
}

void device_weights::upload_all() const {
  const owned_stream stream = create_stream();
  std::string storage;
  for (const stack& tensor : stacks_) {
    CUdeviceptr next = tensor.memory.address();
    for (const slice& part : tensor.slices) {
      const std::string_view bytes = read(part, storage);
      upload(next, bytes.data(), bytes.size(), stream.get());
      next += bytes.size();
    }
  }
}

std::vector<buffer_description> device_weights::buffers() const {
  std::vector<buffer_description> all;
  all.reserve(stacks_.size());
  for (const stack& tensor : stacks_) {
    all.push_back({tensor.slices.front().tensor.name, tensor.memory.address(), tensor.memory.bytes()});
  }
  return all;
}

}  // namespace medusa::llm
