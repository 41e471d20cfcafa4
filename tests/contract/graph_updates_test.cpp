// Changing an executable graph after it has been instantiated.

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

class GraphUpdates : public driver_test {
 protected:
  CUgraph chain(const std::vector<unsigned>& digits) {
    CUgraph graph = make_graph();
    std::vector<CUgraphNode> last;
    for (const unsigned digit : digits) last = {add_append(graph, digit, last)};
    return graph;
  }

  static CUgraphExecUpdateResult update(CUgraphExec exec, CUgraph graph) {
    CUgraphExecUpdateResultInfo outcome{};
    const CUresult status = cuGraphExecUpdate(exec, graph, &outcome);
    EXPECT_EQ(status, outcome.result == CU_GRAPH_EXEC_UPDATE_SUCCESS ? CUDA_SUCCESS
                                                                     : CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    return outcome.result;
  }
};

TEST_F(GraphUpdates, AnUpdateTakesParametersAndKeepsTheOriginalNodesAsNames) {
  CUgraph original = make_graph();
  CUgraphNode first = add_append(original, 1);
  add_append(original, 2, {first});
  CUgraphExec exec = instantiate(original);
  ASSERT_EQ(update(exec, chain({3, 4})), CU_GRAPH_EXEC_UPDATE_SUCCESS);
  EXPECT_EQ(run(exec), 34U);

  word_arguments arguments(word, 9);
  const auto parameters = node_parameters(append, arguments);
  OK(cuGraphExecKernelNodeSetParams(exec, first, &parameters));
  EXPECT_EQ(run(exec), 94U);
  EXPECT_EQ(run(instantiate(original)), 12U);
}

TEST_F(GraphUpdates, AnotherShapeIsRefusedAndChangesNothing) {
  CUgraphExec exec = instantiate(chain({1, 2}));
  EXPECT_EQ(update(exec, chain({3})), CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
  EXPECT_EQ(update(exec, chain({3, 4, 5})), CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
  CUgraph apart = chain({3});
  add_append(apart, 4);
  EXPECT_EQ(update(exec, apart), CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
  CUgraph with_fill = capture([&] {
    OK(launch(append, word, 3));
    OK(cuMemsetD32Async(word, 4, 1, stream));
  });
  EXPECT_EQ(update(exec, with_fill), CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED);
  EXPECT_EQ(run(exec), 12U);
}

TEST_F(GraphUpdates, AQueuedLaunchKeepsItsParameters) {
  CUgraphExec exec = instantiate(chain({1}));
  CUgraph changed = chain({2});
  gate held(stream, 2);
  OK(cuGraphLaunch(exec, stream));
  ASSERT_EQ(update(exec, changed), CU_GRAPH_EXEC_UPDATE_SUCCESS);
  held.open();
  EXPECT_EQ(read(word), 1U);
  EXPECT_EQ(run(exec), 2U);
}

TEST_F(GraphUpdates, ADisabledNodeStaysDisabledThroughAnUpdate) {
  CUgraph graph = make_graph();
  CUgraphNode middle = add_append(graph, 2, {add_append(graph, 1)});
  add_append(graph, 3, {middle});
  CUgraphExec exec = instantiate(graph);
  OK(cuGraphNodeSetEnabled(exec, middle, 0));
  ASSERT_EQ(update(exec, chain({4, 5, 6})), CU_GRAPH_EXEC_UPDATE_SUCCESS);
  unsigned enabled = 1;
  OK(cuGraphNodeGetEnabled(exec, middle, &enabled));
  EXPECT_EQ(enabled, 0U);
  EXPECT_EQ(run(exec), 46U);
  OK(cuGraphNodeSetEnabled(exec, middle, 1));
  EXPECT_EQ(run(exec), 456U);
}

TEST_F(GraphUpdates, AChildGraphTakesTheParametersOfOneOfItsShape) {
  CUgraph graph = make_graph();
  CUgraphNode first = add_append(graph, 1);
  CUgraphNode child = nullptr;
  OK(cuGraphAddChildGraphNode(&child, graph, &first, 1, chain({2, 3})));
  add_append(graph, 4, {child});
  CUgraphExec exec = instantiate(graph);
  OK(cuGraphExecChildGraphNodeSetParams(exec, child, chain({7, 8})));
  EXPECT_NE(cuGraphExecChildGraphNodeSetParams(exec, child, chain({5, 5, 5})), CUDA_SUCCESS);
  EXPECT_EQ(run(exec), 1784U);
}

TEST_F(GraphUpdates, HostAndEventNodesChange) {
  int calls[2] = {};
  CUDA_HOST_NODE_PARAMS call{[](void* count) { ++*static_cast<int*>(count); }, &calls[0]};
  CUgraph graph = make_graph();
  CUgraphNode host = nullptr;
  CUgraphNode record = nullptr;
  OK(cuGraphAddHostNode(&host, graph, nullptr, 0, &call));
  OK(cuGraphAddEventRecordNode(&record, graph, &host, 1, make_event()));
  CUgraphExec exec = instantiate(graph);
  call.userData = &calls[1];
  CUevent done = make_event();
  OK(cuGraphExecHostNodeSetParams(exec, host, &call));
  OK(cuGraphExecEventRecordNodeSetEvent(exec, record, done));
  EXPECT_EQ(cuGraphExecHostNodeSetParams(exec, record, &call), CUDA_ERROR_INVALID_VALUE);

  gate held(stream);
  OK(cuGraphLaunch(exec, stream));
  EXPECT_EQ(cuEventQuery(done), CUDA_ERROR_NOT_READY);
  held.open();
  OK(cuEventSynchronize(done));
  EXPECT_EQ(calls[0], 0);
  EXPECT_EQ(calls[1], 1);
}

}  // namespace
}  // namespace medusa::testing
