// What Medusa assumes about reading graphs through the getters, and about building them again.

#include <array>
#include <future>

#include "self_test/checks.hpp"

namespace medusa::self_test {
namespace {

CUgraphNode captured_node(workbench& bench, const std::function<void()>& body) {
  const std::vector<CUgraphNode> nodes = workbench::nodes_of(bench.capture(body));
  expect_equal(nodes.size(), 1, "counting the nodes of one captured launch");
  return nodes.front();
}

CUgraphEdgeData edge_into(CUgraphNode node) {
  CUgraphNode from = nullptr;
  CUgraphEdgeData data{};
  std::size_t count = 1;
  MUST_SUCCEED(cuGraphNodeGetDependencies(node, &from, &data, &count));
  return data;
}

std::string kernel_getters(workbench& bench) {
  const auto run_rebuilt = [&](const std::function<void()>& launch) {
    CUDA_KERNEL_NODE_PARAMS parameters{};
    MUST_SUCCEED(cuGraphKernelNodeGetParams(captured_node(bench, launch), &parameters));
    CUgraph graph = bench.make_graph();
    CUgraphNode added = nullptr;
    MUST_SUCCEED(cuGraphAddKernelNode(&added, graph, nullptr, 0, &parameters));
    return bench.run(bench.instantiate(graph));
  };
  expect_equal(run_rebuilt([&] { MUST_SUCCEED(bench.launch(bench.store, bench.word, 7)); }), 7,
               "a function's node, rebuilt from its getter,");

  CUkernel kernel = nullptr;
  MUST_SUCCEED(cuLibraryGetKernel(&kernel, bench.load_library(), "mixed"));
  const auto launch_packed = [&] {
    std::array<std::uint64_t, 5> packed{1, bench.word, 20, 30, 400};
    std::size_t size = sizeof packed;
    std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, packed.data(), CU_LAUNCH_PARAM_BUFFER_SIZE,
                               &size, CU_LAUNCH_PARAM_END};
    MUST_SUCCEED(cuLaunchKernel(reinterpret_cast<CUfunction>(kernel), 1, 1, 1, 1, 1, 1, 0, bench.stream,
                                nullptr, extra.data()));
  };
  expect_equal(run_rebuilt(launch_packed), 451,
               "a library's kernel with packed arguments, rebuilt from its getter,");
  return {};
}

std::string transfer_getters(workbench& bench) {
  const std::vector<CUgraphNode> captured = workbench::nodes_of(bench.capture([&] {
    MUST_SUCCEED(cuMemsetD16Async(bench.word + 64, 0x0102, 2, bench.stream));
    MUST_SUCCEED(cuMemcpyAsync(bench.word, bench.word + 64, 4, bench.stream));
  }));
  expect_equal(captured.size(), 2, "counting the nodes of a captured fill and copy");
  CUDA_MEMSET_NODE_PARAMS fill{};
  CUDA_MEMCPY3D copy{};
  MUST_SUCCEED(cuGraphMemsetNodeGetParams(captured[0], &fill));
  MUST_SUCCEED(cuGraphMemcpyNodeGetParams(captured[1], &copy));
  CUgraph graph = bench.make_graph();
  CUgraphNode first = nullptr;
  CUgraphNode second = nullptr;
  MUST_SUCCEED(cuGraphAddMemsetNode(&first, graph, nullptr, 0, &fill, bench.context));
  MUST_SUCCEED(cuGraphAddMemcpyNode(&second, graph, &first, 1, &copy, bench.context));
  expect_equal(bench.run(bench.instantiate(graph)), 0x01020102,
               "a fill and a copy, rebuilt from their getters,");
  return {};
}

std::string node_order(workbench& bench) {
  CUgraph graph = bench.make_graph();
  const std::vector added{bench.add_append(graph, 2), bench.add_append(graph, 1), bench.add_append(graph, 3)};
  const std::array from{added[1], added[0]};
  const std::array to{added[0], added[2]};
  MUST_SUCCEED(cuGraphAddDependencies(graph, from.data(), to.data(), nullptr, from.size()));
  expect(workbench::nodes_of(graph) == added, "a graph does not list its nodes in the order of creation");
  expect_equal(bench.run(bench.instantiate(graph)), 123, "a chain of three kernels");
  return {};
}

// Medusa keeps one graph for each shape, and rewrites it for each executable graph.
std::string node_rewriting(workbench& bench) {
  CUgraph graph = nullptr;
  MUST_SUCCEED(cuGraphCreate(&graph, 0));
  CUDA_MEMSET_NODE_PARAMS fill{bench.word, 0, 1, sizeof(unsigned), 1, 1};
  CUgraphNode first = nullptr;
  MUST_SUCCEED(cuGraphAddMemsetNode(&first, graph, nullptr, 0, &fill, bench.context));
  CUgraphNode second = bench.add_append(graph, 2, {first});
  CUgraphExec before = bench.instantiate(graph);
  fill.value = 3;
  word_arguments arguments(bench.word, 4);
  const CUDA_KERNEL_NODE_PARAMS launch = workbench::node_parameters(bench.append, arguments);
  MUST_SUCCEED(cuGraphMemsetNodeSetParams(first, &fill));
  MUST_SUCCEED(cuGraphKernelNodeSetParams(second, &launch));
  CUgraphExec after = bench.instantiate(graph);
  MUST_SUCCEED(cuGraphDestroy(graph));
  expect_equal(bench.run(before), 12, "a graph that was instantiated before its nodes were rewritten");
  expect_equal(bench.run(after), 34, "a graph that was instantiated after its nodes were rewritten");
  return {};
}

std::string attribute_getters(workbench& bench) {
  const auto attribute_of = [](CUgraphNode node, CUlaunchAttributeID id) {
    CUlaunchAttributeValue value{};
    MUST_SUCCEED(cuGraphKernelNodeGetAttribute(node, id, &value));
    return value;
  };
  int greatest = 0;
  MUST_SUCCEED(cuCtxGetStreamPriorityRange(nullptr, &greatest));
  const CUlaunchAttribute priority{.id = CU_LAUNCH_ATTRIBUTE_PRIORITY, .value = {.priority = greatest}};
  CUgraphNode captured =
      captured_node(bench, [&] { MUST_SUCCEED(bench.launch_with(bench.store, {priority})); });
  expect(attribute_of(captured, priority.id).priority == greatest, "a captured node has lost its priority");
  CUgraphNode added = bench.add_append(bench.make_graph(), 1);
  MUST_SUCCEED(cuGraphKernelNodeSetAttribute(added, priority.id, &priority.value));
  expect(attribute_of(added, priority.id).priority == greatest,
         "a node does not keep the priority that is set");

  std::string refused;
  for (int id = 1; id <= CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING; ++id) {
    CUlaunchAttributeValue value{};
    if (cuGraphKernelNodeGetAttribute(added, static_cast<CUlaunchAttributeID>(id), &value) != CUDA_SUCCESS)
      refused += fmt::format(" {}", id);
  }
  return refused.empty() ? "" : "the driver has no getter for the attributes" + refused;
}

std::string edge_data(workbench& bench) {
  needs_programmatic_launches();
  const std::vector<CUgraphNode> captured = workbench::nodes_of(bench.capture([&] {
    MUST_SUCCEED(bench.launch(bench.store, bench.word, 1));
    MUST_SUCCEED(bench.launch_with(bench.store, {{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                                  .value = {.programmaticStreamSerializationAllowed = 1}}}));
  }));
  expect_equal(captured.size(), 2, "counting the nodes of two captured launches");
  const std::array<CUgraphEdgeData, 2> records{CUgraphEdgeData{}, edge_into(captured[1])};
  expect(records[1].type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC,
         "a captured programmatic launch does not have a programmatic edge");
  const auto keeps_records = [&](std::size_t edges_in_a_call) {
    CUgraph graph = bench.make_graph();
    const std::array nodes{bench.add_append(graph, 1), bench.add_append(graph, 2),
                           bench.add_append(graph, 3)};
    for (std::size_t i = 0; i < records.size(); i += edges_in_a_call)
      MUST_SUCCEED(cuGraphAddDependencies(graph, &nodes[i], &nodes[i + 1], &records[i], edges_in_a_call));
    return edge_into(nodes[1]).type == records[0].type && edge_into(nodes[2]).type == records[1].type;
  };
  expect(keeps_records(1), "an edge loses its data, even when it is added by a call of its own");
  return keeps_records(2) ? "" : "edges that are added in one call share their data, which Medusa allows for";
}

std::string work_beside_capture(workbench& bench) {
  CUstream own = bench.make_stream();
  const auto in_background = [&] {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    MUST_SUCCEED(cuCtxSetCurrent(bench.context));
    MUST_SUCCEED(cuThreadExchangeStreamCaptureMode(&mode));
    bench.allocate(256);
    bench.map_granule(bench.reserve(workbench::granule()));
    bench.load_library();
    CUgraph graph = bench.make_graph();
    bench.add_append(graph, 1);
    MUST_SUCCEED(cuGraphUpload(bench.instantiate(graph), own));
    MUST_SUCCEED(cuStreamSynchronize(own));
  };
  CUgraph graph = bench.capture([&] {
    MUST_SUCCEED(bench.launch(bench.append, bench.word, 4));
    std::async(std::launch::async, in_background).get();
    MUST_SUCCEED(bench.launch(bench.append, bench.word, 2));
  });
  expect_equal(bench.run(bench.instantiate(graph)), 42, "a graph that was captured beside other work");
  return {};
}

std::string capture_into_graph(workbench& bench) {
  CUgraph graph = bench.make_graph();
  CUgraphNode first = bench.add_append(graph, 1);
  CUgraphNode second = bench.add_append(graph, 2, {first});
  MUST_SUCCEED(
      cuStreamBeginCaptureToGraph(bench.stream, graph, &first, nullptr, 1, CU_STREAM_CAPTURE_MODE_RELAXED));
  MUST_SUCCEED(cuStreamUpdateCaptureDependencies(bench.stream, &second, nullptr, 1,
                                                 CU_STREAM_SET_CAPTURE_DEPENDENCIES));
  MUST_SUCCEED(bench.launch(bench.append, bench.word, 3));
  CUgraph ended = nullptr;
  MUST_SUCCEED(cuStreamEndCapture(bench.stream, &ended));
  expect(ended == graph, "a stream capture into an existing graph returns another graph");
  expect_equal(bench.run(bench.instantiate(graph)), 123, "a graph that a stream capture has continued");
  return {};
}

constexpr contract_check checks[] = {
    {"kernel-getters", "saving and restoring any kernel node", kernel_getters},
    {"transfer-getters", "saving and restoring copy and fill nodes", transfer_getters},
    {"node-order", "saving and restoring any graph", node_order},
    {"node-rewriting", "restoring several graphs of one shape, such as one for each batch size",
     node_rewriting},
    {"attribute-getters", "kernels with launch attributes", attribute_getters},
    {"edge-data", "programmatic dependent launches", edge_data},
    {"work-beside-capture", "building graphs in the background while the engine captures",
     work_beside_capture},
    {"capture-into-graph", "graphs with NCCL calls", capture_into_graph},
};

}  // namespace

std::span<const contract_check> graph_contract() { return checks; }

}  // namespace medusa::self_test
