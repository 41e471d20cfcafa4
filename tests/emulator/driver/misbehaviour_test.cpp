// MEDUSA_EMULATOR_MISBEHAVE: faults in graphs that are built node by node.

#include <gmock/gmock.h>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

using ::testing::ElementsAre;

class Misbehaviour : public driver_test {
 protected:
  // Builds a graph that appends 1, 2 and 3, in that order.
  CUgraph build_chain() {
    CUgraph graph = make_graph();
    first = add_append(graph, 1);
    second = add_append(graph, 2, {first});
    third = add_append(graph, 3, {second});
    return graph;
  }

  unsigned run_from_zero(CUgraph graph) {
    write(word, 0);
    return run(instantiate(graph));
  }

  void expect_capture_to_work() {
    CUgraph graph = capture([&] {
      OK(launch(append, word, 4));
      OK(launch(append, word, 5));
    });
    EXPECT_EQ(nodes_of(graph).size(), 2U);
    EXPECT_EQ(run_from_zero(graph), 45U);
  }

  static std::size_t edge_count(CUgraph graph) {
    std::size_t count = 0;
    OK(cuGraphGetEdges(graph, nullptr, nullptr, nullptr, &count));
    return count;
  }

  CUgraphNode first = nullptr;
  CUgraphNode second = nullptr;
  CUgraphNode third = nullptr;
};

TEST_F(Misbehaviour, ARewrittenNodeKeepsAStaleArgumentAndShowsIt) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_MISBEHAVE", "stale-argument"});
  CUgraph graph = build_chain();
  word_arguments arguments(word, 9);
  CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(append, arguments);
  OK(cuGraphKernelNodeSetParams(second, &parameters));
  EXPECT_EQ(run_from_zero(graph), 123U);
  OK(cuGraphKernelNodeGetParams(second, &parameters));
  EXPECT_EQ(*static_cast<const unsigned*>(parameters.kernelParams[1]), 2U);
  expect_capture_to_work();
}

TEST_F(Misbehaviour, ADroppedNodeDoesNotRunAndNoGetterShowsIt) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_MISBEHAVE", "dropped-node"});
  CUgraph graph = build_chain();
  EXPECT_EQ(run_from_zero(graph), 12U);
  EXPECT_THAT(nodes_of(graph), ElementsAre(first, second, third));
  EXPECT_EQ(edge_count(graph), 2U);
  unsigned enabled = 0;
  OK(cuGraphNodeGetEnabled(instantiate(graph), third, &enabled));
  EXPECT_EQ(enabled, 1U);

  CUgraph parent = make_graph();
  CUgraphNode child = nullptr;
  OK(cuGraphAddChildGraphNode(&child, parent, nullptr, 0, graph));
  EXPECT_EQ(run_from_zero(parent), 12U);
  expect_capture_to_work();
}

TEST_F(Misbehaviour, ALostNodeDoesNotRunAndIsInNoList) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_MISBEHAVE", "lost-node"});
  CUgraph graph = build_chain();
  EXPECT_EQ(run_from_zero(graph), 12U);
  EXPECT_THAT(nodes_of(graph), ElementsAre(first, second));
  EXPECT_EQ(edge_count(graph), 1U);
  expect_capture_to_work();
}

}  // namespace
}  // namespace medusa::testing
