// A program with no Medusa calls, whose graph Medusa prepares in the background.

#include <thread>

#include "self_test/engine.hpp"
#include "support/file.hpp"
#include "support/settings.hpp"

namespace medusa::self_test {
namespace {

// A real program loads its weights meanwhile. This one would reach its graph before the background thread
// does, so under `medusa run` it waits until the timeline shows that the graph is prepared.
void wait_for_background() {
  const std::string timeline = settings::text(settings::timeline);
  for (int tries = 0; !timeline.empty() && tries < 1000; ++tries) {
    if (read_whole_file(timeline).find("prepare graph") != std::string::npos) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

void unmodified_program(engine& program) {
  const CUdeviceptr in = program.buffer(100);
  CUgraph graph = program.capture([&] {
    MUST_SUCCEED(cuMemsetD32Async(in, 7, 2, program.stream));
    program.fold(in);
    MUST_SUCCEED(cuMemcpyDtoDAsync(program.word + 64, in, 32, program.stream));
    program.call(program.append, program.word, 1U);
  });
  wait_for_background();
  CUgraphExec exec = program.instantiate(graph);
  // Medusa has to translate the program's node into that of the prepared graph.
  word_arguments arguments(program.word + 4, 2);
  const CUDA_KERNEL_NODE_PARAMS changed = workbench::node_parameters(program.append, arguments);
  MUST_SUCCEED(cuGraphExecKernelNodeSetParams(exec, workbench::nodes_of(graph).at(3), &changed));
  program.current().graphs.push_back(exec);
}

constexpr graph_check checks[] = {
    {"unmodified-program", "preparing the graphs of programs with no Medusa calls", unmodified_program},
};

}  // namespace

std::span<const graph_check> unstaged_checks() { return checks; }

}  // namespace medusa::self_test
