#include "runtime/graphs/live_nodes.hpp"

#include <algorithm>
#include <unordered_map>

namespace medusa::live {
namespace {

// Edges mostly come in the order of their nodes, so few need looking up.
class node_numbers {
 public:
  explicit node_numbers(const std::vector<CUgraphNode>& nodes) : nodes_(nodes) {}

  std::uint32_t operator()(CUgraphNode node) {
    for (const std::uint32_t guess : {last_, last_ + 1}) {
      if (guess < nodes_.size() && nodes_[guess] == node) return last_ = guess;
    }
    for (std::uint32_t i = all_.size(); i < nodes_.size(); ++i) all_[nodes_[i]] = i;
    return last_ = all_.at(node);
  }

 private:
  const std::vector<CUgraphNode>& nodes_;
  std::unordered_map<CUgraphNode, std::uint32_t> all_;
  std::uint32_t last_ = 0;
};

CUdevice current_ordinal() {
  CUdevice ordinal = 0;
  MEDUSA_CUDA(cuCtxGetDevice, &ordinal);
  return ordinal;
}

bool has_clusters() {
  int supported = 0;
  MEDUSA_CUDA(cuDeviceGetAttribute, &supported, CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, current_ordinal());
  return supported != 0;
}

// `get` reads a function attribute. The three sides of a required cluster are either all zero or all
// positive.
cluster_size read_required_cluster(const char* call, auto get) {
  cluster_size size{};
  for (unsigned axis = 0; axis < size.size(); ++axis) {
    int side = 0;
    const auto which = static_cast<CUfunction_attribute>(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH + axis);
    if (!has_attribute(call, get(&side, which)) || side == 0) return {};
    size[axis] = side;
  }
  return size;
}

}  // namespace

bool has_attribute(const char* call, CUresult status) {
  if (status == CUDA_ERROR_INVALID_VALUE || status == CUDA_ERROR_NOT_SUPPORTED) return false;
  check_status(call, status);
  return true;
}

std::vector<function_attribute> attributes_of(CUfunction function, CUkernel kernel, CUdevice ordinal) {
  std::vector<function_attribute> attributes;
  for (const CUfunction_attribute which : settable_attributes) {
    int value = 0;
    if (!has_attribute("cuFuncGetAttribute", MEDUSA_TRY(cuFuncGetAttribute, &value, which, function)))
      continue;
    if (int of_kernel = 0; kernel != nullptr) {
      MEDUSA_CUDA(cuKernelGetAttribute, &of_kernel, which, kernel, ordinal);
      attributes.push_back({static_cast<std::uint32_t>(which), of_kernel, true});
    }
    attributes.push_back({static_cast<std::uint32_t>(which), value, false});
  }
  return attributes;
}

cluster_size required_cluster(CUfunction function, CUkernel kernel) {
  const cluster_size own =
      read_required_cluster("cuFuncGetAttribute", [&](int* side, CUfunction_attribute which) {
        return MEDUSA_TRY(cuFuncGetAttribute, side, which, function);
      });
  if (own != cluster_size{} || kernel == nullptr) return own;
  const CUdevice ordinal = current_ordinal();
  return read_required_cluster("cuKernelGetAttribute", [&](int* side, CUfunction_attribute which) {
    return MEDUSA_TRY(cuKernelGetAttribute, side, which, kernel, ordinal);
  });
}

std::optional<CUlaunchAttributeValue> attribute_of(CUgraphNode node, CUlaunchAttributeID id,
                                                   const cluster_size& required) {
  const bool is_cluster = id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  // This runs twelve times for each node, so the driver writes straight into the result.
  std::optional<CUlaunchAttributeValue> value(std::in_place);
  const CUresult status = MEDUSA_TRY(cuGraphKernelNodeGetAttribute, node, id, &*value);
  if (has_attribute("cuGraphKernelNodeGetAttribute", status)) {
    if (is_cluster && value->clusterDim.x == 0) value->clusterDim = {required[0], required[1], required[2]};
    return value;
  }
  if (is_cluster && has_clusters()) fail("the driver does not tell a kernel node's cluster size");
  if (id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
    fail("the driver does not tell whether a kernel node is cooperative");
  value.reset();
  return value;
}

std::vector<CUgraphNode> nodes_of(CUgraph graph) {
  std::size_t count = 0;
  MEDUSA_CUDA(cuGraphGetNodes, graph, nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  if (count != 0) MEDUSA_CUDA(cuGraphGetNodes, graph, nodes.data(), &count);
  return nodes;
}

std::vector<parameter> parameters_of(CUfunction function) {
  std::vector<parameter> parameters;
  while (true) {
    std::size_t offset = 0;
    std::size_t size = 0;
    const CUresult status = MEDUSA_TRY(cuFuncGetParamInfo, function, parameters.size(), &offset, &size);
    if (status == CUDA_ERROR_INVALID_VALUE) return parameters;
    check_status("cuFuncGetParamInfo", status);
    parameters.push_back({static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(size)});
  }
}

std::optional<std::string_view> packed_arguments(void** extra) {
  const char* buffer = nullptr;
  std::size_t size = 0;
  for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) {
      buffer = static_cast<const char*>(extra[1]);
    } else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) {
      size = *static_cast<const std::size_t*>(extra[1]);
    } else {
      return std::nullopt;
    }
  }
  return buffer == nullptr ? std::string_view() : std::string_view(buffer, size);
}

listed_edges list_edges(CUgraph graph) {
  std::size_t count = 0;
  MEDUSA_CUDA(cuGraphGetEdges, graph, nullptr, nullptr, nullptr, &count);
  listed_edges edges{std::vector<CUgraphNode>(count), std::vector<CUgraphNode>(count),
                     std::vector<CUgraphEdgeData>(count)};
  if (count != 0)
    MEDUSA_CUDA(cuGraphGetEdges, graph, edges.from.data(), edges.to.data(), edges.data.data(), &count);
  return edges;
}

graph_edges edges_of(CUgraph graph, const std::vector<CUgraphNode>& nodes) {
  auto [from, to, data] = list_edges(graph);
  const std::size_t count = from.size();
  graph_edges edges;
  edges.all.reserve(count);
  node_numbers number(nodes);
  std::vector<std::size_t> incoming(nodes.size());
  for (std::size_t i = 0; i < count; ++i) {
    if (std::ranges::any_of(data[i].reserved, [](unsigned char byte) { return byte != 0; }))
      fail("a graph has an edge of an unknown kind");
    edges.all.push_back({number(from[i]), number(to[i]), data[i].from_port, data[i].to_port, data[i].type});
    ++incoming[edges.all.back().to];
  }
  if (!std::ranges::is_sorted(edges.all)) std::ranges::sort(edges.all);

  for (std::uint32_t join = 0; join < nodes.size(); ++join) {
    if (incoming[join] < 2) continue;
    MEDUSA_CUDA(cuGraphNodeGetDependencies, nodes[join], from.data(), data.data(), &incoming[join]);
    for (std::size_t i = 0; i < incoming[join]; ++i)
      edges.joins.insert(edges.joins.end(), {number(from[i]), join});
  }
  return edges;
}

}  // namespace medusa::live
