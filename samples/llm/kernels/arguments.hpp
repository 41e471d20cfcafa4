// What the host and the kernels agree on. Each kernel takes one of these structs by value.
#pragma once

#include <cstdint>

namespace medusa::llm {

constexpr int warp_size = 32;
constexpr int model_threads = 128;  // in a block of every kernel of model.cu
constexpr int model_warps = model_threads / warp_size;
constexpr int linear_rows_per_warp = 4;
constexpr int linear_columns_per_load = 8;
constexpr int argmax_logits_per_block = 4096;

// Attention gives each lane one token of a KV block, and then four dimensions of the head.
constexpr int kv_block_tokens = warp_size;
constexpr int max_head_size = 4 * warp_size;

constexpr int padding_position = -1;  // a token that only fills up a graph's batch

struct token_input {
  int token;
  int position;
  int sequence;  // its row of the block tables
};

struct embed_arguments {
  const token_input* tokens;
  const void* table;
  float* output;
  int width;
};

// residual += update, unless that is null; output = norm(residual) * weight.
struct norm_arguments {
  float* residual;
  const float* update;
  const float* weight;
  const int* rows;  // the input row of each output row; null for the same row
  float* output;
  int width;
  float epsilon;
};

// output[tokens, rows] = input[tokens, columns] * weight[rows, columns]^T + bias, which may be null.
struct linear_arguments {
  const float* input;
  const void* weight;
  const float* bias;
  float* output;
  int tokens;
  int rows;
  int columns;
};

struct attention_arguments {
  const token_input* tokens;
  const int* block_tables;
  const float* rotations;  // [position, head_size / 2, cosine and sine]
  float* qkv;              // [token, query heads then key heads then value heads, head_size]
  float* keys;             // [block, KV head, head_size / 4, token in block, 4]
  float* values;           // [block, KV head, token in block, head_size]
  float* output;           // [token, head, head_size]
  int table_width;
  int heads;
  int kv_heads;
  int head_size;
  float scale;
};

struct swiglu_arguments {
  const float* gate_up;  // [token, gate then up, width]
  float* output;
  int width;
};

// `best` starts as zeros. It ends with the complement of each row's winner in its low 32 bits.
struct argmax_arguments {
  const float* logits;
  unsigned long long* best;
  int width;
};

constexpr int max_ranks = 8;
constexpr int all_reduce_threads = 256;
constexpr int all_reduce_max_blocks = 32;
constexpr int all_reduce_pack_bytes = 16;

// A rank's barrier state, which its peers write to. The two-shot kernel's partial sums follow it.
struct alignas(128) rank_signals {
  std::uint32_t entered[all_reduce_max_blocks][max_ranks];
  std::uint32_t finished[all_reduce_max_blocks][max_ranks];
  std::uint32_t calls[all_reduce_max_blocks];
};

// One buffer of every rank, as this rank addresses them.
struct peer_buffers {
  void* of_rank[max_ranks];
};

struct all_reduce_arguments {
  const peer_buffers* inputs;  // a row of the table on the device, so it can be filled after capture
  peer_buffers signals;
  void* output;
  int rank;
  int ranks;
  int packs;
};

}  // namespace medusa::llm
