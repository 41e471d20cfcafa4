// Kernels whose threads depend on their place in the grid, or on each other.
#include <cooperative_groups.h>
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>

#include <cassert>
#include <cstdio>

namespace {

constexpr unsigned all_lanes = 0xffffffff;

__device__ unsigned thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

}  // namespace

extern "C" {

__device__ int primes[5] = {2, 3, 5, 7};
__device__ int* third_prime = &primes[2];
__constant__ double scale = 1.5;
__managed__ int total;

__global__ void use_variables() { total = static_cast<int>(++*third_prime * scale) + primes[4]; }

struct alignas(16) arguments {
  char small;
  int table[6];
};

__device__ __noinline__ int entry_of(const int* table, unsigned index) { return table[index]; }

__global__ void use_parameters(char first, const __grid_constant__ arguments rest, short last, int* out) {
  out[threadIdx.x] =
      first + rest.small + entry_of(rest.table, threadIdx.x) + rest.table[5 - threadIdx.x] * last;
}

// Each thread adds one to the cell for its coordinates.
__global__ void visit(unsigned* cells) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  unsigned lane = 0;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  if (lane == thread % warpSize) ++cells[block * blockDim.x * blockDim.y * blockDim.z + thread];
}

__global__ void __cluster_dims__(2, 3, 1) describe_cluster(uint4* out) {
  cudaGridDependencySynchronize();
  out[blockIdx.y * gridDim.x + blockIdx.x] = {
      __clusterIdx().y * __clusterGridDimInClusters().x + __clusterIdx().x, __clusterRelativeBlockRank(),
      __clusterRelativeBlockIdx().y * __clusterDim().x + __clusterRelativeBlockIdx().x,
      __clusterSizeInBlocks()};
  cudaTriggerProgrammaticLaunchCompletion();
}

__global__ void exchange(const unsigned* in, unsigned (*out)[32]) {
  const unsigned lane = threadIdx.x;
  const unsigned own = in[lane];
  out[0][lane] = __shfl_sync(all_lanes, own, lane * 7);
  out[1][lane] = __shfl_up_sync(all_lanes, own, 3, 8);
  out[2][lane] = __shfl_down_sync(all_lanes, own, 5, 16);
  out[3][lane] = __shfl_xor_sync(all_lanes, own, 9);
  out[4][lane] = __ballot_sync(all_lanes, own % 2);
  out[5][lane] = __all_sync(all_lanes, own % 2) + 2 * __any_sync(all_lanes, own % 2) +
                 4 * __uni_sync(all_lanes, lane < 32);
  out[6][lane] = __match_any_sync(all_lanes, own % 3);
  const unsigned peers = __match_any_sync(all_lanes, own % 3);
  out[7][lane] = __reduce_add_sync(peers, own);
  if (lane % 4 == 0) out[8][lane] = __reduce_max_sync(0x11111111, own) + __popc(__activemask());
}

// The two halves of a warp meet at different instructions.
__global__ void swap_halves(int* values) {
  __shared__ int slots[32];
  if (threadIdx.x < 16) {
    slots[threadIdx.x] = values[threadIdx.x];
    __syncwarp();
    values[threadIdx.x] = slots[threadIdx.x + 16];
  } else {
    asm volatile("nanosleep.u32 1;");
    slots[threadIdx.x] = values[threadIdx.x];
    __syncwarp();
    values[threadIdx.x] = -slots[threadIdx.x - 16];
  }
}

// Prefix sums in each block. Threads from `count` on leave before the first barrier.
__global__ void scan(int* values, unsigned count) {
  extern __shared__ int sums[];
  if (threadIdx.x >= count) return;
  int* own = values + blockIdx.x * count + threadIdx.x;
  __pipeline_memcpy_async(sums + threadIdx.x, own, sizeof(int));
  __pipeline_commit();
  __pipeline_wait_prior(0);
  for (unsigned distance = 1; distance < count; distance *= 2) {
    __syncthreads();
    const int before = threadIdx.x >= distance ? sums[threadIdx.x - distance] : 0;
    __syncthreads();
    sums[threadIdx.x] += before;
  }
  *own = sums[threadIdx.x];
}

__global__ void vote_in_block(int* out) {
  const int count = __syncthreads_count(threadIdx.x % 3 == 0);
  const int every = __syncthreads_and(threadIdx.x != 70);
  const int some = __syncthreads_or(threadIdx.x == 70);
  out[threadIdx.x] = 100 * count + 10 * (every != 0) + (some != 0);
}

// The second warp produces, the first consumes, and the third takes no part.
__global__ void hand_over(int* out) {
  __shared__ int slots[32];
  if (threadIdx.x < 32) {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    out[threadIdx.x] = slots[31 - threadIdx.x];
  } else if (threadIdx.x < 64) {
    slots[threadIdx.x - 32] = threadIdx.x;
    asm volatile("bar.arrive 1, 64;" ::: "memory");
  }
  __syncthreads();
}

// Each word is updated by every thread.
__global__ void update(unsigned* words, unsigned long long* wide, float* single, __half2* pair) {
  __shared__ unsigned in_block;
  const unsigned i = thread_number();
  if (threadIdx.x == 0) in_block = 0;
  __syncthreads();
  atomicAdd(&in_block, 1);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(words, in_block);
  atomicMin(reinterpret_cast<int*>(words + 1), -static_cast<int>(i));
  atomicOr(words + 2, 1U << i % 20);
  atomicInc(words + 3, 6);
  atomicDec(words + 4, 6);
  atomicMax(wide, static_cast<unsigned long long>(i) << 33);
  atomicAdd(single, 0.5F);
  if (i < 100) atomicAdd(pair, __floats2half2_rn(1, 2));
}

__global__ void count_under_lock(unsigned* lock, volatile unsigned* count) {
  while (atomicCAS(lock, 0, 1) != 0) {
  }
  __threadfence();
  *count = *count + 1;
  __threadfence();
  atomicExch(lock, 0);
}

// Each thread waits for the next one in the grid.
__global__ void count_down(volatile unsigned* turn) {
  while (*turn != gridDim.x * blockDim.x - 1 - thread_number()) {
  }
  *turn = *turn + 1;
}

// All blocks wait for the last, and every poll sees something new.
__global__ void wait_noisily(unsigned long long* word) {
  if (blockIdx.x == gridDim.x - 1) atomicOr(word, 1);
  while (atomicAdd(word, 2) % 2 == 0) {
  }
}

__global__ void answer(volatile unsigned* ball, unsigned parity, unsigned rounds) {
  for (unsigned i = parity; i < 2 * rounds; i += 2) {
    while (*ball != i) {
    }
    *ball = i + 1;
  }
}

__global__ void print(const char* word) {
  printf("%d %s %5.2f %lld %#x %c 100%%\n", -static_cast<int>(threadIdx.x), word, 1.5, 1LL << 40, 255, 'z');
}

// In each round, every thread takes the value of its place in the next block.
__global__ void rotate_blocks(int* values, int rounds) {
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  for (int round = 0; round < rounds; ++round) {
    const int next = values[(thread_number() + blockDim.x) % grid.num_threads()];
    grid.sync();
    values[thread_number()] = next;
    grid.sync();
  }
}

__global__ void check_small(unsigned limit) { assert(threadIdx.x < limit); }
}
