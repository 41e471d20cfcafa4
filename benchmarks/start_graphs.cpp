#include <medusa/medusa.h>

#include <thread>

#include "benchmarks/clock.hpp"
#include "benchmarks/start.hpp"

namespace medusa::bench {
namespace {

// Stands for the loading of weights, during which Medusa reads the archive. Real engines take seconds.
constexpr std::chrono::milliseconds weight_loading(200);

void require(medusa_status status) {
  if (status != MEDUSA_OK) fail("a call to Medusa failed with status {}: {}", +status, medusa_last_error());
}

std::string key_of(int graph) { return "graph-" + std::to_string(graph); }

CUgraphExec restored_graph(int graph) {
  CUgraphExec exec = nullptr;
  require(medusa_get_graph(key_of(graph).c_str(), &exec));
  return exec;
}

CUgraphExec instantiate(CUgraph graph) {
  CUgraphExec exec = nullptr;
  BENCH_CUDA(cuGraphInstantiateWithFlags, &exec, graph, 0);
  return exec;
}

// A time counts only if the last graph computes what a captured one does. Returns the captured one.
CUgraphExec compare_with_capture(const start& self, CUgraphExec last) {
  CUgraphExec captured = instantiate(capture(self.engine.launches_of(self.work.graphs - 1), self.stream));
  if (self.engine.result_of(last, self.stream) != self.engine.result_of(captured, self.stream))
    fail("the graph computes something else than a captured one");
  return captured;
}

double time_launch(CUgraphExec exec, CUstream stream) {
  return seconds_of([&] {
    BENCH_CUDA(cuGraphLaunch, exec, stream);
    BENCH_CUDA(cuStreamSynchronize, stream);
  });
}

CUgraphExec build_all(const workload& work) {
  for (int graph = 0; graph < work.graphs - 1; ++graph) restored_graph(graph);
  return restored_graph(work.graphs - 1);
}

}  // namespace

double restore_stages(const start& self) {
  std::vector<std::string> names(self.work.stage_each ? self.work.graphs : 1);
  for (int stage = 0; std::string& name : names) name = key_of(stage++);
  std::this_thread::sleep_for(weight_loading);
  return seconds_of([&] {
    for (const std::string& name : names) {
      int restored = 0;
      require(medusa_stage_begin(name.c_str(), &restored));
      if (restored == 0) fail("stage {} was not restored", name);
      require(medusa_stage_end(1));
    }
  });
}

// There is no warm-up, and making up the arguments is not timed.
void time_capture(const start& self) {
  double capturing = 0;
  double recording = 0;
  double nodes = 0;
  for (int number = 0; number < self.work.graphs; ++number) {
    const launches chain = self.engine.launches_of(number);
    const std::string key = key_of(number);
    int restored = 0;
    if (number == 0 || self.work.stage_each)
      recording += seconds_of([&] { require(medusa_stage_begin(key.c_str(), &restored)); });
    CUgraph graph = nullptr;
    capturing += seconds_of([&] { instantiate(graph = capture(chain, self.stream)); });
    recording += seconds_of([&] { require(medusa_put_graph(key.c_str(), graph, 0)); });
    BENCH_CUDA(cuGraphDestroy, graph);
    if (number == self.work.graphs - 1 || self.work.stage_each)
      recording += seconds_of([&] { require(medusa_stage_end(1)); });
    nodes += static_cast<double>(chain.nodes.size());
  }
  report("capturing", capturing);
  report("recording", recording);
  report("nodes", nodes);
}

// The floor is the least work that builds the graphs: one driver call for each node and one for each graph. A
// topology is built once, and rewritten for its other graphs. Arguments are made up in batches, which are not
// timed. All at once they would take 500 MB, and slow the driver down.
void time_floor(const start& self) {
  constexpr int nodes_per_batch = 32'000;
  std::vector<launches> chains;
  std::vector<CUgraphNode> nodes;
  CUgraph graph = nullptr;
  CUgraphExec last = nullptr;
  const auto build = [&](const launches& chain) {
    if (chain.nodes.size() == nodes.size()) {
      for (std::size_t i = 0; i < nodes.size(); ++i)
        BENCH_CUDA(cuGraphKernelNodeSetParams, nodes[i], &chain.nodes[i]);
    } else {
      BENCH_CUDA(cuGraphCreate, &graph, 0);
      nodes.resize(chain.nodes.size());
      for (std::size_t i = 0; i < nodes.size(); ++i)
        BENCH_CUDA(cuGraphAddKernelNode, &nodes[i], graph, i == 0 ? nullptr : &nodes[i - 1], i == 0 ? 0 : 1,
                   &chain.nodes[i]);
    }
    last = instantiate(graph);
  };
  double built = 0;
  for (int number = 0; number < self.work.graphs;) {
    const bool is_first = number == 0;
    chains.resize(std::min(self.work.graphs - number, 1 + nodes_per_batch / self.work.nodes));
    for (launches& chain : chains) chain = self.engine.launches_of(number++);
    if (is_first) std::this_thread::sleep_for(weight_loading);
    built += seconds_of([&] { std::ranges::for_each(chains, build); });
  }
  report("built", built);
  compare_with_capture(self, last);
}

// Launches the graph that the background thread would reach last.
void time_first_launch(const start& self) {
  const double in_stages = restore_stages(self);
  CUgraphExec exec = nullptr;
  const double launching = seconds_of(
      [&] { BENCH_CUDA(cuGraphLaunch, exec = restored_graph(self.work.graphs - 1), self.stream); });
  report("blocked", self.engine.first_allocation_seconds() + in_stages + launching);
  compare_with_capture(self, exec);
}

void time_all_built(const start& self) {
  const double in_stages = restore_stages(self);
  CUgraphExec last = nullptr;
  report("built", in_stages + seconds_of([&] { last = build_all(self.work); }));
  report("in_stages", in_stages);
  compare_with_capture(self, last);
}

void time_replay(const start& self) {
  restore_stages(self);
  CUgraphExec restored = build_all(self.work);
  CUgraphExec captured = compare_with_capture(self, restored);
  std::vector<double> of_restored;
  std::vector<double> of_captured;
  for (int i = 0; i < self.amount; ++i) {
    of_restored.push_back(time_launch(restored, self.stream));
    of_captured.push_back(time_launch(captured, self.stream));
  }
  report("restored", median(of_restored));
  report("captured", median(of_captured));
}

void time_latency_while_building(const start& self) {
  restore_stages(self);
  const double end = now() + self.amount;
  CUgraphExec first = restored_graph(0);
  time_launch(first, self.stream);  // the first launch uploads it
  std::vector<double> latencies;
  do {
    latencies.push_back(time_launch(first, self.stream));
  } while (now() < end);
  report("building", quantile(latencies, 0.99));
  build_all(self.work);
  for (double& latency : latencies) latency = time_launch(first, self.stream);
  report("idle", quantile(latencies, 0.99));
}

}  // namespace medusa::bench
