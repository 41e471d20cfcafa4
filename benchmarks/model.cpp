#include "benchmarks/model.hpp"

#include <medusa/medusa.h>

#include <array>

#include "benchmarks/clock.hpp"
#include "benchmarks/kernels.hpp"

extern "C" const unsigned char bench_image[];

namespace medusa::bench {
namespace {

struct kernel_kind {
  const char* name;
  std::uint64_t words;
  std::uint64_t unused_words;
};

#define AS_NAME(name, bytes, unused) name,
#define AS_KIND(name, bytes, unused) kernel_kind{#name, (bytes) / 8, (unused) / 8},
enum kernel_name { MEDUSA_BENCH_KERNELS(AS_NAME) };
constexpr std::array kinds{MEDUSA_BENCH_KERNELS(AS_KIND)};

constexpr std::array layer_kernels{normalize, narrow_gemm, rotate,    store_keys,  attend,
                                   combine,   narrow_gemm, normalize, narrow_gemm, activate,
                                   quantize,  narrow_gemm, reduce,    elementwise};
constexpr std::uint64_t layer_nodes = layer_kernels.size();
constexpr int pieces = 34;  // of a model that is captured piece by piece
constexpr std::uint64_t weights_per_layer = 6;
constexpr std::uint64_t activation_bytes = 16 << 20;
constexpr std::uint64_t heap_objects = 4096;
constexpr std::uint64_t heap_object_bytes = 208;

// SplitMix64's finaliser, over two numbers.
std::uint64_t mix(std::uint64_t first, std::uint64_t second) {
  std::uint64_t bits = first * 0x9E3779B97F4A7C15 + second + 1;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

std::uint64_t number_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace

struct model::site {
  std::uint64_t tokens;
  std::uint64_t layer;
  std::uint64_t step;    // in the layer
  std::uint64_t launch;  // differs for every node of every graph
};

model::model(const workload& work) : work_(work), heap_(heap_objects * heap_object_bytes) {
  first_allocation_seconds_ = seconds_of([&] { sum_ = allocate(sizeof(std::uint64_t)); });
  CUmodule module = nullptr;
  BENCH_CUDA(cuModuleLoadData, &module, bench_image);
  for (const kernel_kind& kind : kinds)
    BENCH_CUDA(cuModuleGetFunction, &functions_.emplace_back(), module, kind.name);

  activations_ = allocate(activation_bytes);
  medusa_mark_scratch(sum_, sizeof(std::uint64_t));
  medusa_mark_scratch(activations_, activation_bytes);
  const std::uint64_t layers = (work.nodes + work.topologies) / layer_nodes + (work.stage_each ? pieces : 1);
  for (std::uint64_t i = 0; i < layers * weights_per_layer; ++i) {
    const std::size_t bytes = 1536 * (1 + i % weights_per_layer);
    BENCH_CUDA(cuMemsetD8, weights_.emplace_back(allocate(bytes)), i % 256, bytes);
  }
}

// A caching allocator gives each batch size its own places, and every other layer the same ones.
std::uint64_t model::activation(const site& at, std::uint64_t number) const {
  const std::uint64_t tensor = (at.step + number) % 6 * 2 + at.layer % 2;
  return activations_ + mix(at.tokens, tensor) % (activation_bytes / 512) * 512;
}

// What a word means is fixed for a step of the layer. Its value follows the layer and the batch size.
std::uint64_t model::field(const site& at, std::uint64_t word) const {
  const std::uint64_t meaning = mix(at.step, word);
  const std::uint64_t constant = 64 << (meaning >> 8) % 8;
  if (word == 2 || (word > 4 && meaning % 16 == 0)) return activation(at, word);
  if (word == 3) return weights_[at.layer * weights_per_layer + at.step % weights_per_layer];
  if (word == 4) return activation(at, 1);
  switch (meaning % 16) {
    case 1:
    case 2: return (garbage(at, word) << 32) | constant;  // an int, and the padding after it
    case 3: return constant << 32 | at.tokens;
    case 4: return constant * at.tokens;
    case 5: return (std::uint64_t{1} << 40) / (at.tokens + 2);  // a divisor's magic number
    case 6: return meaning >> 4;                                // floats and descriptors
    case 7:
    case 8:
    case 9: return constant;
    case 10: return std::uint64_t{1} << 32 | 1;
    default: return 0;
  }
}

// What earlier calls left on the stack. Most of it follows from the call site. One word in eight is the
// address of a host object, which changes with every launch.
std::uint64_t model::garbage(const site& at, std::uint64_t word) const {
  const std::uint64_t left = mix(at.step + layer_nodes, word);
  const std::uint64_t offset = (left >> 8) % 0x10000;
  switch (left % 8) {
    case 0: return number_of(&heap_[mix(at.launch, word) % heap_objects * heap_object_bytes]);
    case 1: return activation(at, word);
    case 2: return number_of(this) - offset / 8 * 8;
    case 3:
    case 4: return number_of(bench_image) + offset;
    case 5: return at.tokens;
    default: return 0;
  }
}

launches model::launches_of(int graph) const {
  const std::uint64_t count = work_.nodes_of(graph);
  const std::uint64_t tokens = 1 + (work_.stage_each ? graph / pieces : graph);
  const std::uint64_t first_layer = work_.stage_each ? graph % pieces : 0;
  const auto kernel_at = [&](std::uint64_t node) {
    const kernel_name kernel = layer_kernels[node % layer_nodes];
    return kernel == narrow_gemm && tokens / 8 % 2 == 1 ? wide_gemm : kernel;
  };
  std::uint64_t words = 0;
  for (std::uint64_t node = 0; node < count; ++node) words += kinds[kernel_at(node)].words;

  launches made{{}, std::vector<void*>(3 * count), std::vector<std::uint64_t>(words)};
  made.nodes.reserve(count);
  std::uint64_t* next = made.words.data();
  for (std::uint64_t node = 0; node < count; ++node) {
    const kernel_kind& kind = kinds[kernel_at(node)];
    const site at{tokens, first_layer + node / layer_nodes, node % layer_nodes, mix(graph, node)};
    next[0] = sum_;
    next[1] = tokens;
    for (std::uint64_t word = 2; word < kind.words; ++word)
      next[word] = word < kind.words - kind.unused_words ? field(at, word) : garbage(at, word);
    for (std::uint64_t i = 0; i < 3; ++i) made.parameters[3 * node + i] = next + i;
    const auto blocks = static_cast<unsigned>(1 + (tokens + at.step) % 4);
    made.nodes.push_back(
        {functions_[kernel_at(node)], blocks, 1, 1, 32, 1, 1, 0, &made.parameters[3 * node]});
    next += kind.words;
  }
  return made;
}

CUgraph capture(const launches& chain, CUstream stream) {
  BENCH_CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  for (const CUDA_KERNEL_NODE_PARAMS& node : chain.nodes) {
    BENCH_CUDA(cuLaunchKernel, node.func, node.gridDimX, 1, 1, node.blockDimX, 1, 1, 0, stream,
               node.kernelParams, nullptr);
  }
  CUgraph graph = nullptr;
  BENCH_CUDA(cuStreamEndCapture, stream, &graph);
  return graph;
}

std::uint64_t model::result_of(CUgraphExec exec, CUstream stream) const {
  std::uint64_t sum = 0;
  BENCH_CUDA(cuMemsetD8Async, sum_, 0, sizeof sum, stream);
  BENCH_CUDA(cuGraphLaunch, exec, stream);
  BENCH_CUDA(cuStreamSynchronize, stream);
  BENCH_CUDA(cuMemcpyDtoH, &sum, sum_, sizeof sum);
  return sum;
}

}  // namespace medusa::bench
