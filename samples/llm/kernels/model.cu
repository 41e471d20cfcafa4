// A Llama forward pass. Weights keep the checkpoint's format; everything else is fp32.
//
// Every sum is taken in an order that depends on the model's shape alone. So a token's result is
// the same bits whatever else is in the batch, and whichever variant of a kernel computes it.
#include "samples/llm/kernels/arguments.hpp"
#include "samples/llm/kernels/numbers.cuh"

namespace medusa::llm {
namespace {

constexpr unsigned all_lanes = 0xffffffff;
constexpr int group = linear_columns_per_load;

__device__ float warp_sum(float value) {
#pragma unroll
  for (int distance = warp_size / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(all_lanes, value, distance);
  }
  return value;
}

template <typename T>
__device__ T warp_max(T value) {
#pragma unroll
  for (int distance = warp_size / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(all_lanes, value, distance));
  }
  return value;
}

// warp_sum of `Count` values at once, with the same rounding and far fewer shuffles: at each step a
// lane hands half of its values to its partner. Lane L ends with the sum of value L * Count / 32.
template <int Count, int Distance = warp_size / 2>
__device__ float warp_sums(float* values, unsigned lane) {
  if constexpr (Distance == 0) {
    return values[0];
  } else if constexpr (Count == 1) {
    values[0] += __shfl_xor_sync(all_lanes, values[0], Distance);
    return warp_sums<1, Distance / 2>(values, lane);
  } else {
    const bool upper = (lane & Distance) != 0;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const float low = values[i];
      const float high = values[i + Count / 2];
      values[i] = (upper ? high : low) + __shfl_xor_sync(all_lanes, upper ? low : high, Distance);
    }
    return warp_sums<Count / 2, Distance / 2>(values, lane);
  }
}

template <typename Format>
constexpr int packs_per_group = group / per_pack<Format>;

template <typename Format>
__device__ const uint4* find_group(const void* matrix, size_t index) {
  return static_cast<const uint4*>(matrix) + index * packs_per_group<Format>;
}

template <typename Format>
__device__ void load_group(const uint4* packs, float* numbers) {
#pragma unroll
  for (int i = 0; i < packs_per_group<Format>; ++i) {
    unpack<Format>(__ldg(packs + i), numbers + i * per_pack<Format>);
  }
}

// Grid: tokens.
template <typename Format>
__device__ void embed(const embed_arguments& a) {
  const unsigned groups = a.width / group;
  const size_t first = size_t{groups} * a.tokens[blockIdx.x].token;
  auto* output = reinterpret_cast<uint4*>(a.output + size_t{blockIdx.x} * a.width);
  for (unsigned i = threadIdx.x; i < groups; i += model_threads) {
    float numbers[group];
    load_group<Format>(find_group<Format>(a.table, first + i), numbers);
    output[2 * i] = pack<fp32>(numbers);
    output[2 * i + 1] = pack<fp32>(numbers + 4);
  }
}

// A warp computes `Tokens` tokens of four rows, so that it uses each load several times. Tiles that
// hang over an edge repeat the last row or token. Grid: tiles of tokens, tiles of rows.
template <typename Format, int Tokens>
__device__ void linear(const linear_arguments& a) {
  constexpr int rows = linear_rows_per_warp;
  const unsigned lane = threadIdx.x % warp_size;
  const int first_row = (blockIdx.y * model_warps + threadIdx.x / warp_size) * rows;
  const int first_token = blockIdx.x * Tokens;
  const unsigned groups = static_cast<unsigned>(a.columns) / group;

  const uint4* weight_rows[rows];
  const uint4* input_rows[Tokens];
#pragma unroll
  for (int r = 0; r < rows; ++r) {
    weight_rows[r] = find_group<Format>(a.weight, min(first_row + r, a.rows - 1) * groups);
  }
#pragma unroll
  for (int t = 0; t < Tokens; ++t) {
    input_rows[t] = find_group<fp32>(a.input, min(first_token + t, a.tokens - 1) * groups);
  }

  float sums[Tokens * rows] = {};
#pragma unroll 1
  for (unsigned i = lane; i < groups; i += warp_size) {
    float weights[rows][group];
#pragma unroll
    for (int r = 0; r < rows; ++r) load_group<Format>(find_group<Format>(weight_rows[r], i), weights[r]);
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
      float inputs[group];
      load_group<fp32>(find_group<fp32>(input_rows[t], i), inputs);
#pragma unroll
      for (int r = 0; r < rows; ++r) {
#pragma unroll
        for (int k = 0; k < group; ++k)
          sums[t * rows + r] = fmaf(weights[r][k], inputs[k], sums[t * rows + r]);
      }
    }
  }

  constexpr unsigned lanes_per_sum = warp_size / (Tokens * rows);
  const float sum = warp_sums<Tokens * rows>(sums, lane);
  const int row = first_row + lane / lanes_per_sum % rows;
  const int token = first_token + lane / lanes_per_sum / rows;
  if (lane % lanes_per_sum == 0 && row < a.rows && token < a.tokens) {
    a.output[static_cast<size_t>(token) * a.rows + row] = a.bias == nullptr ? sum : sum + a.bias[row];
  }
}

__device__ float4 scaled(float4 v, float factor) {
  return {v.x * factor, v.y * factor, v.z * factor, v.w * factor};
}

__device__ float4 add_scaled(float4 sum, float4 v, float factor) {
  return {fmaf(v.x, factor, sum.x), fmaf(v.y, factor, sum.y), fmaf(v.z, factor, sum.z),
          fmaf(v.w, factor, sum.w)};
}

__device__ float add_dot(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// Where a KV head's part of one of a sequence's blocks starts, in both caches.
__device__ size_t cache_offset(const attention_arguments& a, int sequence, int block, int kv_head) {
  const size_t physical = a.block_tables[sequence * a.table_width + block];
  return (physical * a.kv_heads + kv_head) * kv_block_tokens * a.head_size;
}

__device__ float* qkv_head(const attention_arguments& a, int head) {
  return a.qkv + (size_t{blockIdx.x} * (a.heads + 2 * a.kv_heads) + head) * a.head_size;
}

}  // namespace

#define MEDUSA_KERNEL extern "C" __global__ void __launch_bounds__(model_threads)

#define MEDUSA_WEIGHT_KERNELS(format)                                           \
  MEDUSA_KERNEL embed_##format(embed_arguments a) { embed<format>(a); }         \
  MEDUSA_KERNEL linear_1_##format(linear_arguments a) { linear<format, 1>(a); } \
  MEDUSA_KERNEL linear_4_##format(linear_arguments a) { linear<format, 4>(a); } \
  MEDUSA_KERNEL linear_8_##format(linear_arguments a) { linear<format, 8>(a); }

MEDUSA_WEIGHT_KERNELS(bf16)
MEDUSA_WEIGHT_KERNELS(fp16)
MEDUSA_WEIGHT_KERNELS(fp32)

// Grid: output rows.
MEDUSA_KERNEL add_and_norm(norm_arguments a) {
  __shared__ float4 warp_squares;
  static_assert(model_warps == 4);
  const unsigned packs = a.width / 4;
  const size_t first = size_t{packs} * (a.rows == nullptr ? blockIdx.x : a.rows[blockIdx.x]);
  float4* residual = reinterpret_cast<float4*>(a.residual) + first;

  float squares = 0;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < packs; i += model_threads) {
    float4 v = residual[i];
    if (a.update != nullptr) v = add_scaled(v, reinterpret_cast<const float4*>(a.update)[first + i], 1);
    residual[i] = v;
    squares = add_dot(squares, v, v);
  }
  squares = warp_sum(squares);
  if (threadIdx.x % warp_size == 0)
    reinterpret_cast<float*>(&warp_squares)[threadIdx.x / warp_size] = squares;
  __syncthreads();

  const float total = warp_squares.x + warp_squares.y + warp_squares.z + warp_squares.w;
  const float factor = 1 / sqrtf(total / a.width + a.epsilon);
  float4* output = reinterpret_cast<float4*>(a.output) + size_t{packs} * blockIdx.x;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < packs; i += model_threads) {
    const float4 v = scaled(residual[i], factor);
    const float4 w = reinterpret_cast<const float4*>(a.weight)[i];
    output[i] = {v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w};
  }
}

// Rotates queries in place, and writes rotated keys and values to the cache. A warp has one query
// or KV head. Grid: tokens, tiles of heads.
MEDUSA_KERNEL rotate_and_cache(attention_arguments a) {
  const token_input token = a.tokens[blockIdx.x];
  const int head = blockIdx.y * model_warps + threadIdx.x / warp_size;
  if (token.position == padding_position || head >= a.heads + a.kv_heads) return;

  const unsigned half = a.head_size / 2;
  const unsigned slot = token.position % kv_block_tokens;
  float* numbers = qkv_head(a, head);
#pragma unroll 1
  for (unsigned low = threadIdx.x % warp_size; low < half; low += warp_size) {
    const unsigned high = low + half;
    const float2 turn = reinterpret_cast<const float2*>(a.rotations)[token.position * half + low];
    const float new_low = numbers[low] * turn.x - numbers[high] * turn.y;
    const float new_high = numbers[high] * turn.x + numbers[low] * turn.y;
    if (head < a.heads) {
      numbers[low] = new_low;
      numbers[high] = new_high;
      continue;
    }
    const size_t block = cache_offset(a, token.sequence, token.position / kv_block_tokens, head - a.heads);
    a.keys[block + (low / 4 * kv_block_tokens + slot) * 4 + low % 4] = new_low;
    a.keys[block + (high / 4 * kv_block_tokens + slot) * 4 + high % 4] = new_high;
    const float* value = qkv_head(a, head + a.kv_heads);
    a.values[block + slot * a.head_size + low] = value[low];
    a.values[block + slot * a.head_size + high] = value[high];
  }
}

// Causal attention over the cache, for prefill and decode alike. The warps take turns at the
// sequence's blocks, each with a running softmax, and the first merges them. Grid: tokens, heads.
MEDUSA_KERNEL attend(attention_arguments a) {
  __shared__ float4 warp_outputs[model_warps][warp_size];
  __shared__ float warp_peaks[model_warps];
  __shared__ float warp_totals[model_warps];
  const unsigned lane = threadIdx.x % warp_size;
  const unsigned warp = threadIdx.x / warp_size;
  const token_input token = a.tokens[blockIdx.x];
  const int length = token.position + 1;
  const unsigned packs = a.head_size / 4;
  const int kv_head = blockIdx.y / (a.heads / a.kv_heads);
  const auto* query = reinterpret_cast<const float4*>(qkv_head(a, blockIdx.y));

  float peak = -INFINITY;
  float total = 0;
  float4 output = {};
  for (int block = warp; block * kv_block_tokens < length; block += model_warps) {
    const size_t offset = cache_offset(a, token.sequence, block, kv_head);
    const unsigned filled = min(kv_block_tokens, length - block * kv_block_tokens);
    const float4* key = reinterpret_cast<const float4*>(a.keys + offset) + lane;
    float score = 0;
    for (unsigned i = 0; i < packs; ++i) score = add_dot(score, query[i], key[i * kv_block_tokens]);
    score = lane < filled ? score * a.scale : -INFINITY;

    const float new_peak = max(peak, warp_max(score));
    const float fade = __expf(peak - new_peak);
    const float weight = __expf(score - new_peak);
    peak = new_peak;
    total = fmaf(total, fade, warp_sum(weight));
    output = scaled(output, fade);
    const float4* value = reinterpret_cast<const float4*>(a.values + offset) + min(lane, packs - 1);
    for (unsigned i = 0; i < filled; ++i, value += packs) {
      output = add_scaled(output, *value, __shfl_sync(all_lanes, weight, i));
    }
  }
  warp_outputs[warp][lane] = output;
  if (lane == 0) {
    warp_peaks[warp] = peak;
    warp_totals[warp] = total;
  }
  __syncthreads();
  if (threadIdx.x >= packs) return;

#pragma unroll 1
  for (int other = 1; other < model_warps && other * kv_block_tokens < length; ++other) {
    const float new_peak = max(peak, warp_peaks[other]);
    const float fade = __expf(peak - new_peak);
    const float weight = __expf(warp_peaks[other] - new_peak);
    peak = new_peak;
    total = fmaf(warp_totals[other], weight, total * fade);
    output = add_scaled(scaled(output, fade), warp_outputs[other][lane], weight);
  }
  reinterpret_cast<float4*>(a.output)[(size_t{blockIdx.x} * a.heads + blockIdx.y) * packs + lane] =
      scaled(output, length == 0 ? 0 : 1 / total);
}

// Grid: tokens, tiles of columns.
MEDUSA_KERNEL swiglu(swiglu_arguments a) {
  const int column = blockIdx.y * model_threads + threadIdx.x;
  if (column >= a.width) return;
  const size_t row = size_t{blockIdx.x} * a.width;
  const float gate = a.gate_up[2 * row + column];
  a.output[row + column] = gate / (1 + __expf(-gate)) * a.gate_up[2 * row + a.width + column];
}

// Compares keys that sort as (logit, lowest index first), so the order of blocks does not matter.
// Grid: rows, tiles of columns.
MEDUSA_KERNEL argmax(argmax_arguments a) {
  const float* logits = a.logits + size_t{blockIdx.x} * a.width;
  const unsigned first = blockIdx.y * argmax_logits_per_block;
  const unsigned end = min(first + argmax_logits_per_block, static_cast<unsigned>(a.width));
  unsigned long long best = 0;
  for (unsigned i = first + threadIdx.x; i < end; i += model_threads) {
    const unsigned bits = __float_as_uint(logits[i]);
    const unsigned long long sortable = bits >> 31 != 0 ? ~bits : bits | 0x80000000;
    best = max(best, sortable << 32 | ~i);
  }
  best = warp_max(best);
  if (threadIdx.x % warp_size == 0) atomicMax(a.best + blockIdx.x, best);
}

}  // namespace medusa::llm
