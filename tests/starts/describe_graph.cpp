#include <algorithm>
#include <sstream>

#include "tests/starts/program.hpp"

namespace medusa::testing {
namespace {

// Empty for a number that the driver does not know as an address.
std::string place_of(CUdeviceptr address) {
  CUdeviceptr base = 0;
  std::size_t size = 0;
  if (address == 0 || cuMemGetAddressRange(&base, &size, address) != CUDA_SUCCESS) return "";
  return '<' + std::to_string(address - base) + " of " + std::to_string(size) + '>';
}

void describe_bytes(std::ostream& text, const void* start, std::size_t size) {
  const auto* bytes = static_cast<const unsigned char*>(start);
  for (std::size_t offset = 0; offset < size; ++offset) {
    CUdeviceptr word = 0;
    if (offset + sizeof word <= size) std::memcpy(&word, bytes + offset, sizeof word);
    const std::string place = place_of(word);
    if (!place.empty()) offset += sizeof word - 1;
    text << (place.empty() ? std::to_string(bytes[offset]) : place) << '.';
  }
}

void describe_kernel(std::ostream& text, CUgraphNode node) {
  CUDA_KERNEL_NODE_PARAMS launch{};
  MUST(cuGraphKernelNodeGetParams(node, &launch));
  const char* name = nullptr;
  MUST(launch.kern != nullptr ? cuKernelGetName(&name, launch.kern) : cuFuncGetName(&name, launch.func));
  text << name << (launch.kern != nullptr ? " of a library " : " ") << launch.gridDimX << 'x'
       << launch.gridDimY << 'x' << launch.gridDimZ << ' ' << launch.blockDimX << 'x' << launch.blockDimY
       << 'x' << launch.blockDimZ << " shared " << launch.sharedMemBytes << " arguments ";
  CUfunction function = launch.func;
  if (function == nullptr) MUST(cuKernelGetFunction(&function, launch.kern));
  std::size_t offset = 0;
  std::size_t size = 0;
  for (std::size_t i = 0;
       launch.kernelParams != nullptr && cuFuncGetParamInfo(function, i, &offset, &size) == CUDA_SUCCESS;
       ++i) {
    describe_bytes(text, launch.kernelParams[i], size);
  }
  if (launch.kernelParams == nullptr && launch.extra != nullptr) {
    text << "packed ";
    describe_bytes(text, launch.extra[1], *static_cast<std::size_t*>(launch.extra[3]));
  }
  for (int id = 1; id <= CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING; ++id) {
    CUlaunchAttributeValue value{};
    if (cuGraphKernelNodeGetAttribute(node, static_cast<CUlaunchAttributeID>(id), &value) != CUDA_SUCCESS)
      continue;
    text << " attribute " << id << '=';
    describe_bytes(text, value.pad, id == CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW ? 28 : 12);
  }
}

void describe_copy(std::ostream& text, CUgraphNode node) {
  CUDA_MEMCPY3D copy{};
  MUST(cuGraphMemcpyNodeGetParams(node, &copy));
  text << place_of(copy.srcMemoryType == CU_MEMORYTYPE_HOST ? as_address(copy.srcHost) : copy.srcDevice)
       << " to "
       << place_of(copy.dstMemoryType == CU_MEMORYTYPE_HOST ? as_address(copy.dstHost) : copy.dstDevice)
       << ' ' << copy.srcMemoryType << copy.dstMemoryType;
  for (const std::size_t number :
       {copy.srcXInBytes, copy.srcY, copy.srcZ, copy.srcPitch, copy.srcHeight, copy.dstXInBytes, copy.dstY,
        copy.dstZ, copy.dstPitch, copy.dstHeight, copy.WidthInBytes, copy.Height, copy.Depth}) {
    text << ' ' << number;
  }
}

void describe_node(std::ostream& text, CUgraphNode node) {
  CUgraphNodeType type{};
  MUST(cuGraphNodeGetType(node, &type));
  text << "[type " << type << ' ';
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) describe_kernel(text, node);
  if (type == CU_GRAPH_NODE_TYPE_MEMCPY) describe_copy(text, node);
  if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
    CUDA_MEMSET_NODE_PARAMS fill{};
    MUST(cuGraphMemsetNodeGetParams(node, &fill));
    text << place_of(fill.dst) << ' ' << fill.pitch << ' ' << fill.value << ' ' << fill.elementSize << ' '
         << fill.width << ' ' << fill.height;
  }
  if (type == CU_GRAPH_NODE_TYPE_GRAPH) {
    CUgraph child = nullptr;
    MUST(cuGraphChildGraphNodeGetGraph(node, &child));
    text << describe_graph(child);
  }
  text << "] ";
}

}  // namespace

std::string describe_graph(CUgraph graph) {
  std::ostringstream text;
  std::size_t count = 0;
  MUST(cuGraphGetNodes(graph, nullptr, &count));
  std::vector<CUgraphNode> nodes(count);
  if (count != 0) MUST(cuGraphGetNodes(graph, nodes.data(), &count));
  for (CUgraphNode node : nodes) describe_node(text, node);

  MUST(cuGraphGetEdges(graph, nullptr, nullptr, nullptr, &count));
  std::vector<CUgraphNode> from(count);
  std::vector<CUgraphNode> to(count);
  std::vector<CUgraphEdgeData> data(count);
  if (count != 0) MUST(cuGraphGetEdges(graph, from.data(), to.data(), data.data(), &count));
  std::vector<std::string> edges;
  edges.reserve(count);
  const auto number = [&](CUgraphNode node) {
    return std::to_string(std::ranges::find(nodes, node) - nodes.begin());
  };
  for (std::size_t i = 0; i < count; ++i) {
    edges.push_back(number(from[i]) + '>' + number(to[i]) + ':' + std::to_string(data[i].from_port) +
                    std::to_string(data[i].to_port) + std::to_string(data[i].type));
  }
  std::ranges::sort(edges);
  for (const std::string& edge : edges) text << edge << ' ';
  return text.str();
}

}  // namespace medusa::testing
