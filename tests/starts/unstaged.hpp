// For scripts with no Medusa calls.
#pragma once

#include <thread>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {

// Whether this is a start under `medusa run`.
inline bool is_run() {
  return std::getenv("MEDUSA_ARCHIVE") != nullptr && std::getenv("MEDUSA_JOURNAL") == nullptr;
}

inline std::size_t times_in_timeline(const std::string& text) {
  const std::string timeline = read_file(std::getenv("MEDUSA_TIMELINE"));
  const std::string own = "\"pid\":" + std::to_string(getpid()) + ',';
  std::size_t count = 0;
  for (std::size_t at = timeline.find(text); at != std::string::npos; at = timeline.find(text, at + 1))
    count += timeline.find(own, at) < timeline.find('\n', at) ? 1 : 0;
  return count;
}

// Under `medusa run`, waits until this process's timeline has the text so often. A program does not wait for
// the background, so without this a test could not tell which graphs it gets.
inline void await(std::size_t count, const std::string& text = "prepare graph") {
  for (int tries = 0; is_run() && times_in_timeline(text) < count; ++tries) {
    MUST_HOLD(tries < 10'000);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

struct unstaged_scenario : scenario {
  explicit unstaged_scenario(const script& run) : scenario(run) {
    changes["MEDUSA_TIMELINE"] = folder / "trace";
  }
};

inline CUgraphExec instantiate(CUgraph graph, unsigned long long flags = 0) {
  CUgraphExec exec = nullptr;
  MUST(cuGraphInstantiateWithFlags(&exec, graph, flags));
  return exec;
}

inline void run_and_show(program& engine, CUgraphExec exec, CUdeviceptr out) {
  MUST(cuGraphLaunch(exec, engine.stream));
  engine.show(out);
}

inline std::vector<CUgraphNode> nodes_of(CUgraph graph) {
  std::size_t count = 0;
  MUST(cuGraphGetNodes(graph, nullptr, &count));
  std::vector<CUgraphNode> nodes(count);
  MUST(cuGraphGetNodes(graph, nodes.data(), &count));
  return nodes;
}

}  // namespace medusa::testing
