#include "capture/live_graph.hpp"

#include <algorithm>
#include <memory_resource>
#include <unordered_map>
#include <unordered_set>

#include "runtime/graphs/live_nodes.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

using node_numbers = std::pmr::unordered_map<CUgraphNode, std::uint32_t>;

// Its message already names the node, so the readers of the enclosing graphs pass it on unchanged.
class unsaveable_node : public unsaveable {
 public:
  using unsaveable::unsaveable;
};

template <typename Read>
node read_as(const describer& user, Read read) {
  try {
    return read();
  } catch (const unsaveable_node&) {
    throw;
  } catch (const error& failure) {
    fail<unsaveable_node>("{} cannot be saved: {}", user(), failure.what());
  }
}

std::string node_name(CUgraphNode handle, std::size_t number, const std::string& graph_name) {
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  CUDA_KERNEL_NODE_PARAMS launch{};
  if (MEDUSA_TRY(cuGraphNodeGetType, handle, &type) == CUDA_SUCCESS && type == CU_GRAPH_NODE_TYPE_KERNEL &&
      MEDUSA_TRY(cuGraphKernelNodeGetParams, handle, &launch) == CUDA_SUCCESS) {
    return fmt::format("node {} (kernel {}) of {}", number, in_quotes(kernel_name(launch)), graph_name);
  }
  return fmt::format("node {} of {}", number, graph_name);
}

// All nodes of one group of collectives are saved as a single node. Edges inside the group are dropped, and
// edges into or out of it become full dependencies.
std::vector<edge> read_edges(CUgraph handle, const node_numbers& numbers, std::uint32_t first_collective) {
  const auto [from, to, data] = live::list_edges(handle);
  const std::size_t count = from.size();
  std::vector<edge> edges;
  edges.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    if (std::ranges::any_of(data[i].reserved, [](unsigned char byte) { return byte != 0; })) {
      fail<unsaveable>("a graph has an edge of an unknown kind");
    }
    edge one{numbers.at(from[i]), numbers.at(to[i])};
    if (std::max(one.from, one.to) < first_collective)
      one = {one.from, one.to, data[i].from_port, data[i].to_port, data[i].type};
    if (one.from != one.to) edges.push_back(one);
  }
  if (!std::ranges::is_sorted(edges)) std::ranges::sort(edges);
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
  return edges;
}

const char* why_not(CUgraphNodeType type) {
  switch (type) {
    case CU_GRAPH_NODE_TYPE_HOST: return "it is a host callback";
    case CU_GRAPH_NODE_TYPE_CONDITIONAL: return "it is a conditional node";
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
      return "it is an allocation node that was built by hand, or captured outside a stage";
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL:
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT: return "it uses an external semaphore";
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP: return "it is a stream memory operation";
    default: return "its type is unknown";
  }
}

}  // namespace

graph live_graph_reader::read(CUgraph handle, const std::string& key) {
  pointers_.refresh();
  return read_graph(handle, "graph " + in_quotes(key), 0);
}

graph live_graph_reader::read_graph(CUgraph handle, const std::string& name, std::uint32_t depth) {
  if (depth >= limits::graph_nesting)
    fail<unsaveable>("graphs are nested more than {} deep", limits::graph_nesting);
  const std::vector<CUgraphNode> handles = live::nodes_of(handle);
  const std::vector<collective_group> groups =
      depth == 0 ? collectives_.groups_in(handle) : std::vector<collective_group>();
  std::unordered_set<CUgraphNode> added_by_nccl;
  for (const collective_group& group : groups) added_by_nccl.insert(group.nodes.begin(), group.nodes.end());

  graph result;
  std::pmr::monotonic_buffer_resource memory;
  node_numbers numbers(&memory);
  result.nodes.reserve(handles.size());
  numbers.reserve(handles.size());
  for (CUgraphNode one : handles) {
    if (added_by_nccl.erase(one) != 0) continue;
    const std::size_t number = numbers[one] = result.nodes.size();
    const auto name_it = [&] { return node_name(one, number, name); };
    const describer user = std::cref(name_it);  // a reference needs no allocation
    result.nodes.push_back(read_as(user, [&] { return read_node(one, user, depth); }));
  }
  if (!added_by_nccl.empty()) fail<unsaveable>("the program removed some of NCCL's nodes from {}", name);

  const std::uint32_t first_collective = result.nodes.size();
  for (const collective_group& group : groups) {
    for (CUgraphNode one : group.nodes) numbers[one] = result.nodes.size();
    const describer user = [&] {
      return fmt::format("NCCL call {} of {}", result.nodes.size() - first_collective, name);
    };
    result.nodes.push_back(read_as(user, [&] { return read_collectives(group, user); }));
  }
  result.edges = read_edges(handle, numbers, first_collective);
  return result;
}

node live_graph_reader::read_node(CUgraphNode handle, const describer& user, std::uint32_t depth) {
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  MEDUSA_CUDA(cuGraphNodeGetType, handle, &type);
  CUevent event = nullptr;
  CUgraph child = nullptr;
  switch (type) {
    case CU_GRAPH_NODE_TYPE_EMPTY: return empty_node{};
    case CU_GRAPH_NODE_TYPE_KERNEL: return read_kernel(handle, user);
    case CU_GRAPH_NODE_TYPE_MEMCPY: return read_copy(handle, user);
    case CU_GRAPH_NODE_TYPE_MEMSET: return read_fill(handle, user);
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
      MEDUSA_CUDA(cuGraphEventRecordNodeGetEvent, handle, &event);
      return event_node{false, tables_.event(event)};
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
      MEDUSA_CUDA(cuGraphEventWaitNodeGetEvent, handle, &event);
      return event_node{true, tables_.event(event)};
    case CU_GRAPH_NODE_TYPE_GRAPH:
      MEDUSA_CUDA(cuGraphChildGraphNodeGetGraph, handle, &child);
      return child_node{{read_graph(child, "the child graph in " + user(), depth + 1)}};
    default: throw unsaveable(why_not(type));
  }
}

kernel_node live_graph_reader::read_kernel(CUgraphNode handle, const describer& user) {
  kernel_node kernel = kernels_.read(handle, user);
  if (!warned_of_freed_memory_ && kernels_.uses_freed_memory(kernel)) {
    warned_of_freed_memory_ = true;
    warnings_.push_back(user() + " has an argument that points into a buffer that was freed afterwards");
  }
  return kernel;
}

copy_node live_graph_reader::read_copy(CUgraphNode handle, const describer& user) {
  CUDA_MEMCPY3D copy{};
  MEDUSA_CUDA(cuGraphMemcpyNodeGetParams, handle, &copy);
  if (copy.srcMemoryType == CU_MEMORYTYPE_ARRAY || copy.dstMemoryType == CU_MEMORYTYPE_ARRAY) {
    fail<unsaveable>("it copies to or from a CUDA array");
  }
  const std::uint64_t from =
      copy.srcMemoryType == CU_MEMORYTYPE_HOST ? address_of(copy.srcHost) : copy.srcDevice;
  const std::uint64_t to =
      copy.dstMemoryType == CU_MEMORYTYPE_HOST ? address_of(copy.dstHost) : copy.dstDevice;
  copy_node result{.from = {pointers_.resolve(from, user), copy.srcMemoryType, copy.srcXInBytes, copy.srcY,
                            copy.srcZ, copy.srcPitch, copy.srcHeight},
                   .to = {pointers_.resolve(to, user), copy.dstMemoryType, copy.dstXInBytes, copy.dstY,
                          copy.dstZ, copy.dstPitch, copy.dstHeight},
                   .width = copy.WidthInBytes,
                   .height = copy.Height,
                   .depth = copy.Depth};
  // If the node's context is not known, the likely one is that of the stage's own GPU, where that takes part.
  const std::optional<std::uint32_t> source = pointers_.device_at(from);
  const std::uint32_t owner = pointers_.device_at(to).value_or(source.value_or(record_.device));
  result.device = tables_.device(handle, source == record_.device ? record_.device : owner);
  return result;
}

fill_node live_graph_reader::read_fill(CUgraphNode handle, const describer& user) {
  CUDA_MEMSET_NODE_PARAMS fill{};
  MEDUSA_CUDA(cuGraphMemsetNodeGetParams, handle, &fill);
  const place to = pointers_.resolve(fill.dst, user);
  return {tables_.device(handle, pointers_.device_at(fill.dst).value_or(record_.device)),
          to,
          fill.pitch,
          fill.value,
          fill.elementSize,
          fill.width,
          fill.height};
}

collective_node live_graph_reader::read_collectives(const collective_group& group, const describer& user) {
  collective_node result{.device = tables_.device(group.context)};
  for (const live_collective& live : group.calls) {
    collective_call& call = result.calls.emplace_back(live.call);
    if (call.reduction >= ncclNumOps) fail<unsaveable>("it uses a reduction that the program defined");
    call.communicator = tables_.communicator(live);
    if (live.send != 0 && call.count != 0) call.send = pointers_.resolve(live.send, user);
    if (live.receive != 0 && call.count != 0) call.receive = pointers_.resolve(live.receive, user);
  }
  return result;
}

}  // namespace medusa
