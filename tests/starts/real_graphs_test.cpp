// Graphs that vLLM captured on an A100 are saved, and come back byte for byte. Their arguments hold what no
// test would think of: stack garbage, stale pointers, and numbers that spell the driver's addresses.

#include "tests/starts/real_graphs.hpp"

#include <algorithm>

#include "tests/starts/unstaged.hpp"

namespace medusa::testing {
namespace {

constexpr const char* path_variable = "MEDUSA_A100_GRAPHS";
constexpr std::size_t fill_bytes = 1 << 20;

// The kernels do nothing, and have the real ones' names and parameters.
std::string ptx_for(const real_graphs& graphs) {
  std::string text = ".version 7.0\n.target sm_80\n.address_size 64\n";
  for (const auto& [name, node] : graphs.by_kernel) {
    if (name.empty()) continue;
    text += ".visible .entry " + name + '(';
    for (std::size_t i = 0, end = 0; i < node->offsets.size();
         end = node->offsets[i] + node->arguments[i].size(), ++i) {
      std::size_t alignment = 1;
      while (node->offsets[i] - end >= alignment) alignment *= 2;
      text += std::string(i == 0 ? "" : ", ") + ".param .align " + std::to_string(alignment) + " .b8 p" +
              std::to_string(i) + '[' + std::to_string(node->arguments[i].size()) + ']';
    }
    text += ") { ret; }\n";
  }
  return text;
}

CUgraphNode add_node(program& engine, CUgraph graph, const real_node& node, CUdeviceptr filled) {
  CUgraphNode added = nullptr;
  if (node.kernel.empty()) {
    const auto [element_size, width, value] = node.fill;
    const CUDA_MEMSET_NODE_PARAMS fill{
        filled, 0, static_cast<unsigned>(value), static_cast<unsigned>(element_size), width, 1};
    MUST(cuGraphAddMemsetNode(&added, graph, nullptr, 0, &fill, engine.context));
    return added;
  }
  std::vector<void*> arguments;
  arguments.reserve(node.arguments.size());
  for (const std::string& bytes : node.arguments) arguments.push_back(const_cast<char*>(bytes.data()));
  const CUDA_KERNEL_NODE_PARAMS launch{engine.function(node.kernel.c_str()),
                                       node.grid[0],
                                       node.grid[1],
                                       node.grid[2],
                                       node.block[0],
                                       node.block[1],
                                       node.block[2],
                                       node.shared_bytes,
                                       arguments.data()};
  MUST(cuGraphAddKernelNode(&added, graph, nullptr, 0, &launch));
  return added;
}

CUgraph build(program& engine, const real_graph& logged, CUdeviceptr filled) {
  CUgraph graph = nullptr;
  MUST(cuGraphCreate(&graph, 0));
  std::vector<CUgraphNode> nodes;
  nodes.reserve(logged.nodes.size());
  for (const real_node* node : logged.nodes) nodes.push_back(add_node(engine, graph, *node, filled));
  for (const auto& [from, to] : logged.edges)
    MUST(cuGraphAddDependencies(graph, &nodes.at(from), &nodes.at(to), nullptr, 1));
  return graph;
}

real_node read_back(CUgraphNode handle, CUdeviceptr filled) {
  CUgraphNodeType type{};
  MUST(cuGraphNodeGetType(handle, &type));
  if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
    CUDA_MEMSET_NODE_PARAMS fill{};
    MUST(cuGraphMemsetNodeGetParams(handle, &fill));
    MUST_HOLD(fill.dst == filled && fill.height == 1);
    return {.fill = {fill.elementSize, fill.width, fill.value}};
  }
  CUDA_KERNEL_NODE_PARAMS launch{};
  const char* name = nullptr;
  MUST(cuGraphKernelNodeGetParams(handle, &launch));
  MUST(cuFuncGetName(&name, launch.func));
  real_node node{name,
                 {launch.gridDimX, launch.gridDimY, launch.gridDimZ},
                 {launch.blockDimX, launch.blockDimY, launch.blockDimZ},
                 launch.sharedMemBytes};
  std::size_t offset = 0;
  std::size_t size = 0;
  for (std::size_t i = 0; cuFuncGetParamInfo(launch.func, i, &offset, &size) == CUDA_SUCCESS; ++i) {
    node.offsets.push_back(offset);
    node.arguments.emplace_back(static_cast<const char*>(launch.kernelParams[i]), size);
  }
  return node;
}

bool is_as_logged(CUgraph graph, const real_graph& logged, CUdeviceptr filled) {
  const std::vector<CUgraphNode> nodes = nodes_of(graph);
  std::map<CUgraphNode, std::size_t> numbers;
  for (CUgraphNode node : nodes) numbers.emplace(node, numbers.size());
  std::size_t count = 0;
  MUST(cuGraphGetEdges(graph, nullptr, nullptr, nullptr, &count));
  std::vector<CUgraphNode> from(count);
  std::vector<CUgraphNode> to(count);
  MUST(cuGraphGetEdges(graph, from.data(), to.data(), nullptr, &count));
  std::vector<std::pair<std::size_t, std::size_t>> edges(count);
  for (std::size_t i = 0; i < count; ++i) edges[i] = {numbers.at(from[i]), numbers.at(to[i])};
  std::ranges::sort(edges);
  const auto is_same = [&](CUgraphNode node, const real_node* wanted) {
    return read_back(node, filled) == *wanted;
  };
  return edges == logged.edges && std::ranges::equal(nodes, logged.nodes, is_same);
}

// Each model is a stage. The graphs are never launched, because their pointers are those of another process.
void start_with_real_graphs(program& engine) {
  const real_graphs graphs(std::getenv(path_variable));
  const std::string ptx = ptx_for(graphs);
  engine.start(ptx.c_str());
  const CUdeviceptr filled = engine.buffer(0, fill_bytes);
  CUdeviceptr pooled = 0;
  MUST(cuMemAllocAsync(&pooled, two_mebibytes, engine.stream));  // as a library's workspace
  MUST(cuMemsetD8Async(pooled, 0, two_mebibytes, engine.stream));
  for (const auto& [name, node] : graphs.by_kernel) {
    if (!name.empty())
      MUST(cuFuncSetAttribute(engine.function(name.c_str()), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                              160 << 10));
  }
  std::size_t restored_graphs = 0;
  std::size_t restored_nodes = 0;
  for (const auto& [model, logged] : graphs.by_model) {
    int restored = 0;
    MUST(medusa_stage_begin(model.c_str(), &restored));
    if (restored == 0) MUST(medusa_skip_replays());
    for (std::size_t i = 0; restored == 0 && i < logged.size(); ++i) {
      CUgraph graph = build(engine, logged[i], filled);
      MUST(medusa_put_graph((model + '/' + logged[i].name).c_str(), graph, 0));
      MUST(cuGraphDestroy(graph));
    }
    MUST(medusa_stage_end(1));
    for (std::size_t i = 0; restored != 0 && i < logged.size(); ++i) {
      const std::string key = model + '/' + logged[i].name;
      CUgraph graph = nullptr;
      MUST_HOLD(engine.exec(key) != nullptr);
      MUST(medusa_copy_graph(key.c_str(), &graph));
      must(is_as_logged(graph, logged[i], filled) ? 0 : 1, key.c_str(), __FILE__, __LINE__);
      MUST(cuGraphDestroy(graph));
      ++restored_graphs;
      restored_nodes += logged[i].nodes.size();
    }
  }
  engine.print(std::to_string(restored_graphs) + " graphs, " + std::to_string(restored_nodes) + " nodes");
}

TEST(real_graphs, are_all_saved_and_come_back_byte_for_byte) {
  const char* path = std::getenv(path_variable);
  if (path == nullptr)
    GTEST_SKIP() << path_variable << " does not name the graphs. See docs/internals/testing.md.";
  scenario starts(start_with_real_graphs);
  const temporary_folder unpacked;
  if (!std::filesystem::is_directory(path)) {
    const outcome result = run({"tar", "-xf", path, "-C", unpacked.path()});
    ASSERT_EQ(result.status, 0) << result;
    starts.changes[path_variable] = unpacked.path();
  }
  const start captured = starts.expect_captured();
  EXPECT_THAT(captured.out + captured.err,
              Not(::testing::AnyOf(HasSubstr("always runs"), HasSubstr("warning"))));
  const start restored = starts.restore();
  EXPECT_EQ(restored.status, 0) << restored;
  EXPECT_EQ(restored.results, "result 0: 350 graphs, 139364 nodes\n") << captured << restored;
}

}  // namespace
}  // namespace medusa::testing
