// Reading graphs through the getters, building them again, and running them.

#include <unistd.h>

#include <array>
#include <cstring>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

constexpr CUgraphEdgeData programmatic{CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0,
                                       CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};

class Graphs : public driver_test {
 protected:
  CUgraphNode captured_node(const std::function<void()>& body) { return nodes_of(capture(body)).at(0); }

  static CUDA_KERNEL_NODE_PARAMS parameters_of(CUgraphNode node) {
    CUDA_KERNEL_NODE_PARAMS parameters{};
    OK(cuGraphKernelNodeGetParams(node, &parameters));
    return parameters;
  }

  static CUkernelNodeAttrValue attribute_of(CUgraphNode node, CUkernelNodeAttrID id) {
    CUkernelNodeAttrValue value{};
    OK(cuGraphKernelNodeGetAttribute(node, id, &value));
    return value;
  }

  static CUgraphEdgeData edge_into(CUgraphNode node) {
    CUgraphNode from = nullptr;
    CUgraphEdgeData data{};
    std::size_t count = 1;
    OK(cuGraphNodeGetDependencies(node, &from, &data, &count));
    return data;
  }

  unsigned run_kernel_node(const CUDA_KERNEL_NODE_PARAMS& parameters) {
    CUgraph graph = make_graph();
    CUgraphNode added = nullptr;
    OK(cuGraphAddKernelNode(&added, graph, nullptr, 0, &parameters));
    return run(instantiate(graph));
  }

  static bool is_hopper_or_later() { return attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9; }
};

TEST_F(Graphs, AKernelNodeKeepsACopyOfItsArguments) {
  const auto parameters = parameters_of(captured_node([&] { OK(launch(store, word, 7)); }));
  EXPECT_EQ(parameters.func, store);
  observe("a module's function has a kernel", parameters.kern != nullptr);
  observe("the node names its context", parameters.ctx == context);
  ASSERT_NE(parameters.kernelParams, nullptr);
  EXPECT_EQ(*static_cast<CUdeviceptr*>(parameters.kernelParams[0]), word);
  EXPECT_EQ(*static_cast<unsigned*>(parameters.kernelParams[1]), 7U);
  EXPECT_EQ(run_kernel_node(parameters), 7U);
}

TEST_F(Graphs, PackedArgumentsComeBackInOneForm) {
  std::uint64_t packed[] = {1, word, 20, 30, 400};
  std::size_t size = sizeof packed;
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                   CU_LAUNCH_PARAM_END};
  CUfunction mixed = function("mixed");
  const auto parameters = parameters_of(
      captured_node([&] { OK(cuLaunchKernel(mixed, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, extra)); }));
  packed[4] = 0;
  observe("packed arguments come back as", parameters.extra != nullptr ? "extra" : "kernelParams");
  EXPECT_NE(parameters.extra == nullptr, parameters.kernelParams == nullptr);
  EXPECT_EQ(run_kernel_node(parameters), 451U);
}

TEST_F(Graphs, ALibrarysKernelIsNamedByFunctionOrByKernel) {
  CUkernel kernel = nullptr;
  CUfunction its_function = nullptr;
  OK(cuLibraryGetKernel(&kernel, load_library(), "store"));
  OK(cuKernelGetFunction(&its_function, kernel));
  auto parameters =
      parameters_of(captured_node([&] { OK(launch(reinterpret_cast<CUfunction>(kernel), word, 7)); }));
  observe_quirk("node-names-only-kernel", parameters.func == nullptr);
  observe("kern is the kernel", parameters.kern == kernel);
  EXPECT_TRUE(parameters.func == its_function || (parameters.func == nullptr && parameters.kern == kernel));
  parameters.func = nullptr;
  parameters.kern = kernel;
  parameters.ctx = context;
  EXPECT_EQ(run_kernel_node(parameters), 7U);
  parameters.func = its_function;
  parameters.kern = nullptr;
  EXPECT_EQ(run_kernel_node(parameters), 7U);
}

TEST_F(Graphs, OneGraphIsRewrittenForManyExecutableOnes) {
  CUgraph graph = make_graph();
  CUgraphNode second = add_append(graph, 2, {add_append(graph, 1)});
  CUgraphExec before = instantiate(graph);
  word_arguments arguments(word, 9);
  CUDA_KERNEL_NODE_PARAMS changed = node_parameters(store, arguments);
  changed.gridDimX = 3;
  OK(cuGraphKernelNodeSetParams(second, &changed));
  CUgraphExec after = instantiate(graph);
  EXPECT_EQ(run(before), 12U);
  EXPECT_EQ(run(after), 9U);
}

TEST_F(Graphs, AnExecutableGraphOutlivesItsGraph) {
  CUgraph graph = nullptr;
  OK(cuGraphCreate(&graph, 0));
  add_append(graph, 7);
  CUgraphExec exec = instantiate(graph, CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
  OK(cuGraphDestroy(graph));
  EXPECT_EQ(run(exec), 7U);
  cuuint64_t flags = 0;
  OK(cuGraphExecGetFlags(exec, &flags));
  EXPECT_EQ(flags, CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
}

TEST_F(Graphs, ChangingAnExecutableGraphSparesQueuedLaunches) {
  CUgraph graph = make_graph();
  CUgraphNode node = add_append(graph, 1);
  CUgraphExec exec = instantiate(graph);
  const gate held(stream, 0.05);
  OK(cuGraphLaunch(exec, stream));
  word_arguments arguments(word, 2);
  const CUDA_KERNEL_NODE_PARAMS changed = node_parameters(append, arguments);
  OK(cuGraphExecKernelNodeSetParams(exec, node, &changed));
  OK(cuGraphLaunch(exec, stream));
  EXPECT_EQ(read(word), 12U);
}

TEST_F(Graphs, NodesAreListedInTheOrderOfCreation) {
  CUgraph graph = make_graph();
  const std::vector<CUgraphNode> added = {add_append(graph, 1), add_append(graph, 2), add_append(graph, 3)};
  OK(cuGraphAddDependencies(graph, &added[2], &added[0], nullptr, 1));
  EXPECT_EQ(nodes_of(graph), added);
}

TEST_F(Graphs, EdgesDecideTheOrderAndCannotRepeatOrLoop) {
  CUgraph graph = make_graph();
  CUgraphNode late = add_append(graph, 2);
  CUgraphNode early = add_append(graph, 1);
  OK(cuGraphAddDependencies(graph, &early, &late, nullptr, 1));
  EXPECT_EQ(run(instantiate(graph)), 12U);
  EXPECT_EQ(cuGraphAddDependencies(graph, &early, &late, nullptr, 1), CUDA_ERROR_INVALID_VALUE);
  CUgraphExec exec = nullptr;
  EXPECT_TRUE(cuGraphAddDependencies(graph, &late, &early, nullptr, 1) != CUDA_SUCCESS ||
              cuGraphInstantiateWithFlags(&exec, graph, 0) != CUDA_SUCCESS);
}

TEST_F(Graphs, AnEmptyGraphRuns) { EXPECT_EQ(run(instantiate(make_graph())), 0U); }

TEST_F(Graphs, CopiesAndFillsAreRebuiltFromTheirGetters) {
  unsigned* pinned = allocate_pinned(4);
  const std::vector<CUgraphNode> captured = nodes_of(capture([&] {
    OK(cuMemsetD16Async(word + 64, 0x0102, 2, stream));
    OK(cuMemcpyAsync(word, word + 64, 4, stream));
    OK(cuMemcpyDtoHAsync(pinned, word, 4, stream));
  }));
  CUgraph graph = make_graph();
  CUgraphNode last = nullptr;
  CUDA_MEMSET_NODE_PARAMS fill{};
  OK(cuGraphMemsetNodeGetParams(captured.at(0), &fill));
  OK(cuGraphAddMemsetNode(&last, graph, nullptr, 0, &fill, context));
  for (CUgraphNode original : {captured.at(1), captured.at(2)}) {
    CUDA_MEMCPY3D copy{};
    OK(cuGraphMemcpyNodeGetParams(original, &copy));
    observe("a 1D copy's source type, destination type and pitch",
            ::testing::PrintToString(
                std::vector<std::size_t>{copy.srcMemoryType, copy.dstMemoryType, copy.srcPitch}));
    CUgraphNode before = last;
    OK(cuGraphAddMemcpyNode(&last, graph, &before, 1, &copy, context));
  }
  EXPECT_EQ(run(instantiate(graph)), 0x01020102U);
  EXPECT_EQ(*pinned, 0x01020102U);
}

TEST_F(Graphs, CopiesAndFillsCanBeRewritten) {
  CUgraph graph = capture([&] {
    OK(cuMemsetD8Async(word + 64, 1, 1, stream));
    OK(cuMemcpyDtoDAsync(word, word + 64, 1, stream));
  });
  const std::vector<CUgraphNode> nodes = nodes_of(graph);
  const CUDA_MEMSET_NODE_PARAMS fill{allocate(4), 0, 0x01020304, 4, 1, 1};
  const CUDA_MEMCPY3D copy{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                           .srcDevice = fill.dst,
                           .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                           .dstDevice = word,
                           .WidthInBytes = 4,
                           .Height = 1,
                           .Depth = 1};
  OK(cuGraphMemsetNodeSetParams(nodes.at(0), &fill));
  OK(cuGraphMemcpyNodeSetParams(nodes.at(1), &copy));
  EXPECT_EQ(run(instantiate(graph)), 0x01020304U);
}

TEST_F(Graphs, ACopyNodeNeedsItsMemoryWhenItIsAdded) {
  CUdeviceptr freed = 0;
  OK(cuMemAlloc(&freed, 64 * mebibyte));
  OK(cuMemFree(freed));
  const CUDA_MEMCPY3D copy{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                           .srcDevice = freed,
                           .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                           .dstDevice = word,
                           .WidthInBytes = 4,
                           .Height = 1,
                           .Depth = 1};
  CUgraphNode added = nullptr;
  EXPECT_EQ(cuGraphAddMemcpyNode(&added, make_graph(), nullptr, 0, &copy, context), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Graphs, LaunchAttributesBecomeNodeAttributes) {
  int greatest = 0;
  OK(cuCtxGetStreamPriorityRange(nullptr, &greatest));
  CUgraphNode node = captured_node([&] {
    OK(launch_with(store, {{.id = CU_LAUNCH_ATTRIBUTE_PRIORITY, .value = {.priority = greatest}},
                           {.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value = {.cooperative = 1}}}));
  });
  EXPECT_EQ(attribute_of(node, CU_LAUNCH_ATTRIBUTE_PRIORITY).priority, greatest);
  EXPECT_EQ(attribute_of(node, CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative, 1);
  word_arguments arguments(word, 1);
  const CUDA_KERNEL_NODE_PARAMS changed = node_parameters(append, arguments);
  OK(cuGraphKernelNodeSetParams(node, &changed));
  EXPECT_EQ(attribute_of(node, CU_LAUNCH_ATTRIBUTE_PRIORITY).priority, greatest);
}

TEST_F(Graphs, CapturedAndAddedNodesHaveTheSameDefaultAttributes) {
  CUgraphNode captured = captured_node([&] { OK(launch(append, word, 1)); });
  CUgraphNode added = add_append(make_graph(), 1);
  for (int number = 1; number <= CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING; ++number) {
    const auto id = static_cast<CUkernelNodeAttrID>(number);
    std::array<unsigned, sizeof(CUkernelNodeAttrValue) / sizeof(unsigned)> words[2] = {};
    CUkernelNodeAttrValue values[2] = {};
    const CUresult status = cuGraphKernelNodeGetAttribute(captured, id, &values[0]);
    EXPECT_EQ(cuGraphKernelNodeGetAttribute(added, id, &values[1]), status) << number;
    std::memcpy(words, values, sizeof words);
    EXPECT_EQ(words[0], words[1]) << number;
    observe("default of node attribute " + std::to_string(number),
            status == CUDA_SUCCESS
                ? ::testing::PrintToString(std::vector(words[0].begin(), words[0].begin() + 3))
                : ::testing::PrintToString(status));
  }
}

TEST_F(Graphs, AClusterSizeIsANodeAttribute) {
  if (attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH) == 0) GTEST_SKIP() << "no clusters";
  CUgraphNode node = captured_node([&] {
    OK(launch_with(store, {{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {2, 1, 1}}}},
                   4));
  });
  const CUkernelNodeAttrValue size = attribute_of(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  EXPECT_EQ(size.clusterDim.x, 2U);
  CUDA_KERNEL_NODE_PARAMS parameters = parameters_of(node);
  CUgraph graph = make_graph();
  CUgraphNode added = nullptr;
  OK(cuGraphAddKernelNode(&added, graph, nullptr, 0, &parameters));
  OK(cuGraphKernelNodeSetAttribute(added, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &size));
  EXPECT_EQ(run(instantiate(graph)), 1U);
  parameters.gridDimX = 3;
  observe("rewriting the grid to one that the cluster does not divide",
          cuGraphKernelNodeSetParams(added, &parameters));
}

TEST_F(Graphs, ProgrammaticSerializationBecomesEdgeData) {
  if (!is_hopper_or_later()) GTEST_SKIP() << "no programmatic launches";
  CUgraph graph = capture([&] {
    OK(launch(store, word, 1));
    OK(launch_with(store, {{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                            .value = {.programmaticStreamSerializationAllowed = 1}}}));
  });
  const CUgraphEdgeData data = edge_into(nodes_of(graph).at(1));
  EXPECT_EQ(data.type, programmatic.type);
  EXPECT_EQ(data.from_port, programmatic.from_port);
  CUgraphNode from = nullptr;
  CUgraphNode to = nullptr;
  std::size_t count = 1;
  EXPECT_EQ(cuGraphGetEdges(graph, &from, &to, nullptr, &count), CUDA_ERROR_LOSSY_QUERY);
}

TEST_F(Graphs, OneCallForEachEdgeRecordKeepsTheRecords) {
  if (!is_hopper_or_later()) GTEST_SKIP() << "no programmatic launches";
  const CUgraphEdgeData records[] = {{}, programmatic};
  for (const bool in_one_call : {true, false}) {
    CUgraph graph = make_graph();
    const CUgraphNode nodes[] = {add_append(graph, 1), add_append(graph, 2), add_append(graph, 3)};
    if (in_one_call) {
      OK(cuGraphAddDependencies(graph, nodes, nodes + 1, records, 2));
      observe_quirk("first-edge-record", edge_into(nodes[2]).type != programmatic.type);
      continue;
    }
    for (const int at : {0, 1})
      OK(cuGraphAddDependencies(graph, nodes + at, nodes + at + 1, records + at, 1));
    EXPECT_EQ(edge_into(nodes[1]).type, CU_GRAPH_DEPENDENCY_TYPE_DEFAULT);
    EXPECT_EQ(edge_into(nodes[2]).type, programmatic.type);
  }
}

TEST_F(Graphs, AChildIsACloneThatCanBeChangedInPlace) {
  CUgraph child = make_graph();
  add_append(child, 2);
  CUgraph parent = make_graph();
  CUgraphNode first = add_append(parent, 1);
  CUgraphNode nested = nullptr;
  OK(cuGraphAddChildGraphNode(&nested, parent, &first, 1, child));
  add_append(parent, 4, {nested});
  add_append(child, 9);
  EXPECT_EQ(run(instantiate(parent)), 124U);
  CUgraph embedded = nullptr;
  OK(cuGraphChildGraphNodeGetGraph(nested, &embedded));
  add_append(embedded, 3, nodes_of(embedded));
  EXPECT_EQ(run(instantiate(parent)), 1234U);
}

TEST_F(Graphs, ACloneIsIndependent) {
  CUgraph graph = make_graph();
  CUgraphNode second = add_append(graph, 2, {add_append(graph, 1)});
  CUgraph clone = nullptr;
  CUgraphNode cloned = nullptr;
  OK(cuGraphClone(&clone, graph));
  OK(cuGraphNodeFindInClone(&cloned, second, clone));
  OK(cuGraphDestroyNode(second));
  add_append(clone, 3, {cloned});
  EXPECT_EQ(run(instantiate(graph)), 1U);
  EXPECT_EQ(run(instantiate(clone)), 123U);
  OK(cuGraphDestroy(clone));
}

TEST_F(Graphs, EventNodesOrderOtherStreams) {
  CUevent before = make_event();
  CUevent after = make_event();
  CUstream first = make_stream();
  CUstream last = make_stream();
  CUgraph graph = make_graph();
  CUgraphNode wait = nullptr;
  CUgraphNode record = nullptr;
  OK(cuGraphAddEventWaitNode(&wait, graph, nullptr, 0, before));
  CUgraphNode middle = add_append(graph, 2, {wait});
  OK(cuGraphAddEventRecordNode(&record, graph, &middle, 1, after));
  CUgraphExec exec = instantiate(graph);
  const gate held(first, 0.05);
  OK(launch(append, word, 1, first));
  OK(cuEventRecord(before, first));
  OK(cuGraphLaunch(exec, stream));
  OK(cuStreamWaitEvent(last, after, 0));
  OK(launch(append, word, 3, last));
  OK(cuStreamSynchronize(last));
  EXPECT_EQ(read(word), 123U);
}

TEST_F(Graphs, AHostFunctionBecomesANode) {
  int calls = 0;
  CUgraph graph = capture(
      [&] { OK(cuLaunchHostFunc(stream, [](void* count) { ++*static_cast<int*>(count); }, &calls)); });
  EXPECT_EQ(type_of(nodes_of(graph).at(0)), CU_GRAPH_NODE_TYPE_HOST);
  EXPECT_EQ(calls, 0);
  run(instantiate(graph));
  EXPECT_EQ(calls, 1);
}

TEST_F(Graphs, AConditionalNodeShowsItsTypeAndFollowsItsDefault) {
  CUgraph graph = make_graph();
  CUgraphNodeParams parameters{.type = CU_GRAPH_NODE_TYPE_CONDITIONAL};
  parameters.conditional = {.type = CU_GRAPH_COND_TYPE_IF, .size = 1, .ctx = context};
  OK(cuGraphConditionalHandleCreate(&parameters.conditional.handle, graph, context, 1,
                                    CU_GRAPH_COND_ASSIGN_DEFAULT));
  CUgraphNode added = nullptr;
  OK(cuGraphAddNode(&added, graph, nullptr, nullptr, 0, &parameters));
  add_append(parameters.conditional.phGraph_out[0], 1);
  EXPECT_EQ(type_of(added), CU_GRAPH_NODE_TYPE_CONDITIONAL);
  EXPECT_EQ(nodes_of(graph).size(), 1U);
  EXPECT_EQ(run(instantiate(graph)), 1U);
}

TEST_F(Graphs, AStreamMemoryOperationBecomesABatchNode) {
  CUgraph graph = capture([&] { OK(cuStreamWriteValue32(stream, word, 7, 0)); });
  ASSERT_EQ(type_of(nodes_of(graph).at(0)), CU_GRAPH_NODE_TYPE_BATCH_MEM_OP);
  CUDA_BATCH_MEM_OP_NODE_PARAMS batch{};
  OK(cuGraphBatchMemOpNodeGetParams(nodes_of(graph)[0], &batch));
  CUgraph rebuilt = make_graph();
  CUgraphNode added = nullptr;
  OK(cuGraphAddBatchMemOpNode(&added, rebuilt, nullptr, 0, &batch));
  EXPECT_EQ(run(instantiate(rebuilt)), 7U);
}

TEST_F(Graphs, AUserObjectLastsAsLongAsAnExecutableGraph) {
  static std::atomic<bool> destroyed;
  destroyed = false;
  CUgraph graph = nullptr;
  CUgraphExec exec = nullptr;
  CUuserObject object = nullptr;
  OK(cuGraphCreate(&graph, 0));
  add_append(graph, 1);
  OK(cuUserObjectCreate(
      &object, &destroyed, [](void*) { destroyed = true; }, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  OK(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
  OK(cuGraphInstantiateWithFlags(&exec, graph, 0));
  OK(cuGraphDestroy(graph));
  run(exec);
  EXPECT_FALSE(destroyed);
  OK(cuGraphExecDestroy(exec));
  for (int tries = 0; tries < 20'000 && !destroyed; ++tries) usleep(1000);
  EXPECT_TRUE(destroyed);
}

// Restoring checks that graphs will fit before it builds them, at a few kilobytes a node.
TEST_F(Graphs, ExecutableGraphsTakeDeviceMemory) {
  constexpr long long nodes = 4000;
  CUgraph graph = capture([&] {
    for (int at = 0; at < nodes; ++at) OK(launch(store, word, at));
  });
  const std::size_t before = free_memory();
  OK(cuGraphUpload(instantiate(graph), stream));
  OK(cuStreamSynchronize(stream));
  const long long bytes_per_node = static_cast<long long>(before - free_memory()) / nodes;
  note("bytes of device memory a node", bytes_per_node);
  EXPECT_LT(bytes_per_node, 16 << 10);
}

}  // namespace
}  // namespace medusa::testing
