#include "samples/llm/engine/forward_pass.hpp"

#include <algorithm>
#include <cmath>

#include "samples/llm/log.hpp"

extern "C" const unsigned char llm_model_image[];

namespace medusa::llm {
namespace {

std::size_t bytes_of_inputs(const step& work) {
  return work.tokens.size() * sizeof(token_input) +
         (work.block_tables.size() + work.sampled_rows.size()) * sizeof(int);
}

}  // namespace

// Where a step's tensors lie in a workspace. The first three are copied in together.
struct forward_pass::activations {
  int tokens;
  int samples;
  token_input* inputs;
  int* block_tables;
  int* sampled_rows;
  float* residual;
  float* normed;
  float* qkv;
  float* attended;
  float* gate_up;
  float* hidden;
  float* partial_update;  // this rank's term of `update`
  float* update;
  float* logits;
  unsigned long long* best;
  CUdeviceptr end;
};

forward_pass::forward_pass(const model_config& config, const model_shard& shard,
                           const engine_settings& settings, const device_weights& weights,
                           all_reduce* reducer, CUstream stream)
    : config_(config),
      shard_(shard),
      table_width_(settings.table_width()),
      weights_(weights),
      reducer_(reducer),
      stream_(stream),
      module_(load_module(llm_model_image)),
      embed_(find_kernel(module_, fmt::format("embed_{}", name_of(weights.format)))),
      linear_1_(find_kernel(module_, fmt::format("linear_1_{}", name_of(weights.format)))),
      linear_4_(find_kernel(module_, fmt::format("linear_4_{}", name_of(weights.format)))),
      linear_8_(find_kernel(module_, fmt::format("linear_8_{}", name_of(weights.format)))),
      norm_(find_kernel(module_, "add_and_norm")),
      rotate_(find_kernel(module_, "rotate_and_cache")),
      attend_(find_kernel(module_, "attend")),
      swiglu_(find_kernel(module_, "swiglu")),
      argmax_(find_kernel(module_, "argmax")),
      input_bytes_(
          bytes_of_inputs(padded({}, settings.max_step_tokens(), settings.max_sequences(), table_width_))),
      result_bytes_(settings.max_sequences() * sizeof(unsigned long long)),
      inputs_(allocate_pinned(input_bytes_)),
      results_(allocate_pinned(result_bytes_)) {
  const std::vector<float> rotations = rotation_table(config, settings.context);
  rotations_ = device_buffer(rotations.size() * sizeof(float));
  upload(rotations_.address(), rotations.data(), rotations_.bytes(), stream_);
}

forward_pass::activations forward_pass::lay_out(const step& work, CUdeviceptr workspace) const {
  const std::size_t tokens = work.tokens.size();
  const std::size_t samples = work.sampled_rows.size();
  activations a{.tokens = static_cast<int>(tokens), .samples = static_cast<int>(samples), .end = workspace};
  const auto place = [&]<typename T>(T*& tensor, std::size_t count, std::size_t alignment = 256) {
    a.end = (a.end + alignment - 1) / alignment * alignment;
    tensor = reinterpret_cast<T*>(std::exchange(a.end, a.end + count * sizeof(T)));
  };
  place(a.inputs, tokens);
  place(a.block_tables, work.block_tables.size(), sizeof(int));
  place(a.sampled_rows, samples, sizeof(int));
  place(a.residual, tokens * config_.width);
  place(a.normed, tokens * config_.width);
  place(a.qkv, tokens * (shard_.heads + 2 * shard_.kv_heads) * config_.head_size);
  place(a.attended, tokens * shard_.heads * config_.head_size);
  place(a.gate_up, tokens * 2 * shard_.mlp_width);
  place(a.hidden, tokens * shard_.mlp_width);
  place(a.partial_update, reducer_ == nullptr ? 0 : tokens * config_.width);
  place(a.update, tokens * config_.width);
  place(a.logits, samples * config_.vocabulary);
  place(a.best, samples);
  return a;
}

std::size_t forward_pass::workspace_bytes(const step& largest) const { return lay_out(largest, 0).end; }

std::size_t forward_pass::kv_block_bytes() const {
  return sizeof(float) * config_.layers * 2 * shard_.kv_heads * kv_block_tokens * config_.head_size;
}

void forward_pass::allocate_kv_cache(int blocks) {
  kv_cache_ = about("the KV cache", [&] { return device_buffer(blocks * kv_block_bytes()); });
}

void forward_pass::write_inputs(const step& work) {
  if (bytes_of_inputs(work) > input_bytes_) fail("a step of {} tokens is too large", work.tokens.size());
  void* next = std::ranges::copy(work.tokens, static_cast<token_input*>(inputs_.get())).out;
  next = std::ranges::copy(work.block_tables, static_cast<int*>(next)).out;
  std::ranges::copy(work.sampled_rows, static_cast<int*>(next));
}

void forward_pass::enqueue(const step& work, const device_buffer& workspace) const {
  const activations a = lay_out(work, workspace.address());
  LLM_CUDA(cuMemcpyHtoDAsync, address_of(a.inputs), inputs_.get(), bytes_of_inputs(work), stream_);
  launch(embed_, {a.tokens}, model_threads, stream_,
         embed_arguments{a.inputs, weights_.embeddings.numbers, a.residual, config_.width});
  for (int layer = 0; layer < config_.layers; ++layer) {
    attention(a, layer);
    mlp(a, layer);
  }
  if (a.samples > 0) sample(a);
}

void forward_pass::attention(const activations& a, int layer) const {
  const layer_weights& weights = weights_.layers[layer];
  const std::size_t cache_part = kv_cache_.bytes() / (2 * config_.layers);
  const CUdeviceptr keys = kv_cache_.address() + 2 * layer * cache_part;
  const attention_arguments arguments{.tokens = a.inputs,
                                      .block_tables = a.block_tables,
                                      .rotations = rotations_.as<float>(),
                                      .qkv = a.qkv,
                                      .keys = reinterpret_cast<float*>(keys),
                                      .values = reinterpret_cast<float*>(keys + cache_part),
                                      .output = a.attended,
                                      .table_width = table_width_,
                                      .heads = shard_.heads,
                                      .kv_heads = shard_.kv_heads,
                                      .head_size = config_.head_size,
                                      .scale = 1 / std::sqrt(static_cast<float>(config_.head_size))};
  normalize(a, layer == 0 ? nullptr : a.update, weights.attention_norm);
  linear(weights.qkv, a.normed, a.qkv, a.tokens);
  launch(rotate_, {a.tokens, tiles(shard_.heads + shard_.kv_heads, model_warps)}, model_threads, stream_,
         arguments);
  launch(attend_, {a.tokens, shard_.heads}, model_threads, stream_, arguments);
  project_to_update(a, weights.attention_output, a.attended);
}

void forward_pass::mlp(const activations& a, int layer) const {
  const layer_weights& weights = weights_.layers[layer];
  normalize(a, a.update, weights.mlp_norm);
  linear(weights.gate_up, a.normed, a.gate_up, a.tokens);
  launch(swiglu_, {a.tokens, tiles(shard_.mlp_width, model_threads)}, model_threads, stream_,
         swiglu_arguments{a.gate_up, a.hidden, shard_.mlp_width});
  project_to_update(a, weights.down, a.hidden);
}

void forward_pass::sample(const activations& a) const {
  normalize(a, a.update, weights_.final_norm, a.sampled_rows);
  linear(weights_.output, a.normed, a.logits, a.samples);
  LLM_CUDA(cuMemsetD8Async, address_of(a.best), 0, a.samples * sizeof *a.best, stream_);
  launch(argmax_, {a.samples, tiles(config_.vocabulary, argmax_logits_per_block)}, model_threads, stream_,
         argmax_arguments{a.logits, a.best, config_.vocabulary});
  LLM_CUDA(cuMemcpyDtoHAsync, results_.get(), address_of(a.best), a.samples * sizeof *a.best, stream_);
}

void forward_pass::normalize(const activations& a, const float* update, const float* weight,
                             const int* rows) const {
  launch(norm_, {rows == nullptr ? a.tokens : a.samples}, model_threads, stream_,
         norm_arguments{a.residual, update, weight, rows, a.normed, config_.width,
                        static_cast<float>(config_.norm_epsilon)});
}

void forward_pass::linear(const matrix& weight, const float* input, float* output, int tokens) const {
  const auto run = [&](CUfunction kernel, int tokens_per_block) {
    launch(kernel, {tiles(tokens, tokens_per_block), tiles(weight.rows, model_warps * linear_rows_per_warp)},
           model_threads, stream_,
           linear_arguments{input, weight.numbers, weight.bias, output, tokens, weight.rows, weight.columns});
  };
  if (tokens == 1) return run(linear_1_, 1);
  if (tokens <= 4) return run(linear_4_, 4);
  run(linear_8_, 8);
}

void forward_pass::project_to_update(const activations& a, const matrix& weight, const float* input) const {
  if (reducer_ == nullptr) return linear(weight, input, a.update, a.tokens);
  linear(weight, input, a.partial_update, a.tokens);
  reducer_->enqueue(address_of(a.partial_update), address_of(a.update),
                    sizeof(float) * a.tokens * config_.width, number_format::fp32, stream_);
}

std::vector<int> forward_pass::read_results(std::size_t count) const {
  LLM_CUDA(cuStreamSynchronize, stream_);
  const auto* best = static_cast<const unsigned long long*>(results_.get());
  std::vector<int> tokens(count);
  for (std::size_t i = 0; i < count; ++i) tokens[i] = static_cast<int>(~best[i]);
  return tokens;
}

std::vector<float> forward_pass::read_logits(const step& work, const device_buffer& workspace,
                                             std::size_t sample) const {
  std::vector<float> logits(config_.vocabulary);
  const float* row = lay_out(work, workspace.address()).logits + sample * logits.size();
  LLM_CUDA(cuMemcpyDtoH, logits.data(), address_of(row), logits.size() * sizeof(float));
  return logits;
}

std::vector<buffer_description> forward_pass::buffers() const {
  std::vector<buffer_description> all = {{"inputs", address_of(inputs_.get()), input_bytes_, true},
                                         {"results", address_of(results_.get()), result_bytes_, true},
                                         {"rotations", rotations_.address(), rotations_.bytes()}};
  if (kv_cache_.bytes() > 0) all.push_back({"kv-cache", kv_cache_.address(), kv_cache_.bytes(), true});
  return all;
}

}  // namespace medusa::llm
