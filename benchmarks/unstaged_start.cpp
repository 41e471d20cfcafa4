// A start of the made-up engine with no stages: it captures and instantiates every graph itself.
#include <algorithm>
#include <thread>

#include "benchmarks/clock.hpp"
#include "benchmarks/model.hpp"
#include "benchmarks/program_main.hpp"

namespace medusa::bench {
namespace {

constexpr std::chrono::milliseconds weight_loading(500);

// Keeps each kernel's first five words: its sum, its batch size and three pointers.
void clear_garbage(launches& chain) {
  for (std::size_t node = 0; node < chain.nodes.size(); ++node) {
    const auto start_of = [&](std::size_t number) {
      return number < chain.nodes.size() ? static_cast<std::uint64_t*>(chain.nodes[number].kernelParams[0])
                                         : chain.words.data() + chain.words.size();
    };
    std::uint64_t* const end = start_of(node + 1);
    std::fill(start_of(node) + std::min<std::ptrdiff_t>(5, end - start_of(node)), end, 0);
  }
}

void run(const std::vector<std::string>& words) {
  if (words.size() != 5) fail("usage: bench_unstaged_start clean|garbage GRAPHS NODES TOPOLOGIES");
  const workload work{std::stoi(words[2]), std::stoi(words[3]), std::stoi(words[4])};
  CUstream stream = open_gpu();
  const model engine(work);
  std::this_thread::sleep_for(weight_loading);

  double capturing = 0;
  double instantiating = 0;
  CUgraphExec exec = nullptr;
  for (int number = 0; number < work.graphs; ++number) {
    launches chain = engine.launches_of(number);
    if (words[1] == "clean") clear_garbage(chain);
    CUgraph graph = nullptr;
    capturing += seconds_of([&] { graph = capture(chain, stream); });
    instantiating += seconds_of([&] { BENCH_CUDA(cuGraphInstantiateWithFlags, &exec, graph, 0); });
    BENCH_CUDA(cuGraphDestroy, graph);
  }
  fmt::print("instantiating {}\nwhole {}\nresult {}\n", instantiating, capturing + instantiating,
             engine.result_of(exec, stream) % 1'000'000'007);
  fmt::print("ended {}\n", now());
}

}  // namespace
}  // namespace medusa::bench

int main(int count, char** arguments) {
  return medusa::bench::program_main(count, arguments, medusa::bench::run);
}
