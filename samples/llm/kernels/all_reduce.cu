// All-reduce by reading peers' memory. Both kernels add in rank order, in fp32, so they give the
// same bits as each other and on every rank.
//
// Block B of a rank meets block B of every peer twice a call. It writes the call's number into the
// peers' signals, and waits until its own signals hold that number from each of them. The two
// meetings use separate slots, so no rank can overwrite a number that a slower one has yet to see.
// Nothing is ever reset: the numbers only have to be equal on all ranks between calls.
#include "samples/llm/kernels/arguments.hpp"
#include "samples/llm/kernels/numbers.cuh"

namespace medusa::llm {
namespace {

using meeting_slots = std::uint32_t[all_reduce_max_blocks][max_ranks];

__device__ rank_signals* signals_of(const all_reduce_arguments& a, int rank) {
  // A search with constant indices keeps the arguments out of local memory.
  void* found = nullptr;
#pragma unroll
  for (int i = 0; i < max_ranks; ++i) found = i == rank ? a.signals.of_rank[i] : found;
  return static_cast<rank_signals*>(found);
}

__device__ uint4* partial_sums_of(const all_reduce_arguments& a, int rank) {
  return reinterpret_cast<uint4*>(signals_of(a, rank) + 1);
}

// What any of the meeting blocks wrote before this call, all of them can read after it.
__device__ void meet_peers(const all_reduce_arguments& a, meeting_slots rank_signals::* slots,
                           std::uint32_t call) {
  __syncthreads();
  if (threadIdx.x < a.ranks) {
    std::uint32_t* theirs = &(signals_of(a, threadIdx.x)->*slots)[blockIdx.x][a.rank];
    const std::uint32_t* mine = &(signals_of(a, a.rank)->*slots)[blockIdx.x][threadIdx.x];
    asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(theirs), "r"(call) : "memory");
    for (;;) {
      std::uint32_t seen;
      asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(seen) : "l"(mine) : "memory");
      if (seen == call) break;
      __nanosleep(32);
    }
  }
  __syncthreads();
}

__device__ std::uint32_t enter(const all_reduce_arguments& a) {
  std::uint32_t& calls = signals_of(a, a.rank)->calls[blockIdx.x];
  const std::uint32_t call = calls + 1;
  meet_peers(a, &rank_signals::entered, call);
  if (threadIdx.x == 0) calls = call;
  return call;
}

template <typename Format>
__device__ uint4 sum_over_ranks(const all_reduce_arguments& a, int index) {
  float sums[per_pack<Format>] = {};
  for (int rank = 0; rank < a.ranks; ++rank) {
    float numbers[per_pack<Format>];
    unpack<Format>(static_cast<const uint4*>(a.inputs->of_rank[rank])[index], numbers);
#pragma unroll
    for (int i = 0; i < per_pack<Format>; ++i) sums[i] += numbers[i];
  }
  return pack<Format>(sums);
}

__device__ int first_pack() { return blockIdx.x * all_reduce_threads + threadIdx.x; }
__device__ int pack_stride() { return gridDim.x * all_reduce_threads; }

// Every rank reads all of every input.
template <typename Format>
__device__ void one_shot(const all_reduce_arguments& a) {
  const std::uint32_t call = enter(a);
#pragma unroll 1
  for (int i = first_pack(); i < a.packs; i += pack_stride()) {
    static_cast<uint4*>(a.output)[i] = sum_over_ranks<Format>(a, i);
  }
  meet_peers(a, &rank_signals::finished, call);  // after this the input may be overwritten
}

// Every rank sums its share, and then collects the others'. A block collects only what the blocks
// that it met have written. The next call's first meeting keeps the partial sums until then.
template <typename Format>
__device__ void two_shot(const all_reduce_arguments& a) {
  const std::uint32_t call = enter(a);
  const int share = (a.packs + a.ranks - 1) / a.ranks;
  uint4* own_sums = partial_sums_of(a, a.rank);
#pragma unroll 1
  for (int i = first_pack(); i < min(share, a.packs - a.rank * share); i += pack_stride()) {
    own_sums[i] = sum_over_ranks<Format>(a, a.rank * share + i);
  }
  meet_peers(a, &rank_signals::finished, call);
#pragma unroll 1
  for (int turn = 0; turn < a.ranks; ++turn) {
    const int rank = (a.rank + turn) % a.ranks;  // staggered, to spread the load over the links
    const uint4* sums = partial_sums_of(a, rank);
#pragma unroll 1
    for (int i = first_pack(); i < min(share, a.packs - rank * share); i += pack_stride()) {
      static_cast<uint4*>(a.output)[rank * share + i] = sums[i];
    }
  }
}

}  // namespace

#define MEDUSA_KERNEL extern "C" __global__ void __launch_bounds__(all_reduce_threads)

#define MEDUSA_ALL_REDUCE_KERNELS(format)                                          \
  MEDUSA_KERNEL one_shot_##format(all_reduce_arguments a) { one_shot<format>(a); } \
  MEDUSA_KERNEL two_shot_##format(all_reduce_arguments a) { two_shot<format>(a); }

MEDUSA_ALL_REDUCE_KERNELS(bf16)
MEDUSA_ALL_REDUCE_KERNELS(fp16)
MEDUSA_ALL_REDUCE_KERNELS(fp32)

}  // namespace medusa::llm
