#include "evidence/graph_reading.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/graphs/live_nodes.hpp"

namespace medusa {
namespace {

// An exact and a portable digest of the same thing.
using digests = std::array<digest, 2>;

// The order of the terms of a sum does not matter.
void add_to(digests& sum, const digests& term) {
  for (std::size_t i = 0; i < sum.size(); ++i)
    sum[i] = {sum[i].low + term[i].low, sum[i].high + term[i].high};
}

// Collects the bytes of one node, in both forms.
class node_text {
 public:
  void add(std::string_view exact, std::string_view portable) {
    texts_[0] += exact;
    texts_[1] += portable;
  }
  void add(std::string_view both) { add(both, both); }
  void add_numbers(std::initializer_list<std::uint64_t> numbers) {
    add(bytes_in(numbers.begin(), numbers.size()));
  }
  void add(const digests& other) { add(bytes_in(other.data(), 1), bytes_in(&other[1], 1)); }
  [[nodiscard]] digests finish() const { return {digest_of(texts_[0]), digest_of(texts_[1])}; }

 private:
  template <typename Element>
  static std::string_view bytes_in(const Element* first, std::size_t count) {
    return {reinterpret_cast<const char*>(first), count * sizeof(Element)};
  }

  std::array<std::string, 2> texts_;
};

class reader {
 public:
  reader(graph_reading& result, const global_list& globals, range fixed)
      : result_(result), globals_(globals), fixed_(fixed) {}

  // Each node's digest covers those of the nodes that it depends on, and the graph's is their sum.
  digests read_graph(CUgraph graph) {
    const std::vector<CUgraphNode> nodes = live::nodes_of(graph);
    const std::vector<edge> edges = live::edges_of(graph, nodes).all;
    std::vector<std::uint32_t> unread_before(nodes.size());
    for (const edge& one : edges) ++unread_before[one.to];
    std::vector<std::uint32_t> ready;
    for (std::uint32_t number = 0; number < nodes.size(); ++number) {
      if (unread_before[number] == 0) ready.push_back(number);
    }
    std::vector<digests> before(nodes.size());
    digests whole{};
    while (!ready.empty()) {
      const std::uint32_t number = ready.back();
      ready.pop_back();
      node_text text = read_node(nodes[number]);
      text.add(before[number]);
      const digests own = text.finish();
      add_to(whole, own);
      for (const edge& one : std::ranges::equal_range(edges, number, {}, &edge::from)) {
        node_text link;
        link.add(own);
        link.add_numbers({one.from_port, one.to_port, one.type});
        add_to(before[one.to], link.finish());
        if (--unread_before[one.to] == 0) ready.push_back(one.to);
      }
    }
    return whole;
  }

  digests read_kernels_of(CUgraph graph, const stage_record& stage) {
    digests whole{};
    for (CUgraphNode node : live::nodes_of(graph)) {
      if (type_of(node) != CU_GRAPH_NODE_TYPE_KERNEL) continue;
      CUDA_KERNEL_NODE_PARAMS launch{};
      MEDUSA_CUDA(cuGraphKernelNodeGetParams, node, &launch);
      if (std::ranges::count(stage.kernels, kernel_of(launch).name, &kernel_record::name) != 0)
        add_to(whole, read_node(node).finish());
    }
    return whole;
  }

 private:
  struct known_kernel {
    std::string name;
    std::vector<parameter> parameters;
    live::cluster_size required_cluster{};
  };

  static CUgraphNodeType type_of(CUgraphNode node) {
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
    MEDUSA_CUDA(cuGraphNodeGetType, node, &type);
    return type;
  }

  node_text read_node(CUgraphNode node) {
    node_text text;
    const CUgraphNodeType type = type_of(node);
    text.add_numbers({type});
    if (type == CU_GRAPH_NODE_TYPE_KERNEL) add_kernel(text, node);
    if (type == CU_GRAPH_NODE_TYPE_MEMCPY) add_copy(text, node);
    if (type == CU_GRAPH_NODE_TYPE_MEMSET) add_fill(text, node);
    if (CUgraph child = nullptr; type == CU_GRAPH_NODE_TYPE_GRAPH) {
      MEDUSA_CUDA(cuGraphChildGraphNodeGetGraph, node, &child);
      text.add(read_graph(child));
    }
    result_.has_events |= type == CU_GRAPH_NODE_TYPE_EVENT_RECORD || type == CU_GRAPH_NODE_TYPE_WAIT_EVENT;
    return text;
  }

  const known_kernel& kernel_of(const CUDA_KERNEL_NODE_PARAMS& launch) {
    const std::pair key{launch.func, launch.kern};
    if (const auto known = kernels_.find(key); known != kernels_.end()) return known->second;
    CUfunction function = launch.func;
    if (launch.kern != nullptr) MEDUSA_CUDA(cuKernelGetFunction, &function, launch.kern);
    const char* name = nullptr;
    MEDUSA_CUDA(cuFuncGetName, &name, function);
    return kernels_[key] = {name, live::parameters_of(function),
                            live::required_cluster(function, launch.kern)};
  }

  void add_kernel(node_text& text, CUgraphNode node) {
    CUDA_KERNEL_NODE_PARAMS launch{};
    MEDUSA_CUDA(cuGraphKernelNodeGetParams, node, &launch);
    const known_kernel& kernel = kernel_of(launch);
    text.add(kernel.name);
    text.add_numbers({launch.gridDimX, launch.gridDimY, launch.gridDimZ, launch.blockDimX, launch.blockDimY,
                      launch.blockDimZ, launch.sharedMemBytes});
    const std::string_view packed = launch.kernelParams == nullptr && launch.extra != nullptr
                                        ? live::packed_arguments(launch.extra).value_or("")
                                        : "";
    for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
      const auto [offset, size] = kernel.parameters[i];
      add_bytes(text, launch.kernelParams != nullptr
                          ? std::string_view(static_cast<const char*>(launch.kernelParams[i]), size)
                          : packed.substr(std::min<std::size_t>(offset, packed.size()), size));
    }
    for (const auto& [id, bytes] : live::node_attributes) {
      if (const auto value = live::attribute_of(node, id, kernel.required_cluster))
        text.add({value->pad, bytes});
    }
  }

  void add_copy(node_text& text, CUgraphNode node) {
    CUDA_MEMCPY3D copy{};
    MEDUSA_CUDA(cuGraphMemcpyNodeGetParams, node, &copy);
    add_address(text, copy.srcMemoryType == CU_MEMORYTYPE_HOST ? address_of(copy.srcHost) : copy.srcDevice);
    add_address(text, copy.dstMemoryType == CU_MEMORYTYPE_HOST ? address_of(copy.dstHost) : copy.dstDevice);
    text.add_numbers({copy.WidthInBytes, copy.Height, copy.Depth, copy.srcXInBytes, copy.srcY, copy.srcZ,
                      copy.dstXInBytes, copy.dstY, copy.dstZ});
    // A driver may put what it likes into fields that have no effect.
    if (copy.Height * copy.Depth > 1) text.add_numbers({copy.srcPitch, copy.dstPitch});
    if (copy.Depth > 1) text.add_numbers({copy.srcHeight, copy.dstHeight});
  }

  void add_fill(node_text& text, CUgraphNode node) {
    CUDA_MEMSET_NODE_PARAMS fill{};
    MEDUSA_CUDA(cuGraphMemsetNodeGetParams, node, &fill);
    add_address(text, fill.dst);
    text.add_numbers(
        {fill.value, fill.elementSize, fill.width, fill.height, fill.height > 1 ? fill.pitch : 0});
  }

  void add_address(node_text& text, std::uint64_t address) {
    add_bytes(text, {reinterpret_cast<const char*>(&address), sizeof address});
  }

  // A packed struct can hold a pointer at any offset.
  void add_bytes(node_text& text, std::string_view bytes) {
    std::string portable(bytes);
    std::uint64_t word = 0;
    for (std::size_t offset = 0; offset + sizeof word <= bytes.size(); ++offset) {
      std::memcpy(&word, &bytes[offset], sizeof word);
      if (word >> 32 == 0 || word >> 47 != 0) continue;
      if (fixed_.holds(word)) {
        (bytes.size() == sizeof word ? result_.pointers : result_.possible_pointers).insert(word);
      } else if (const listed_global* global = global_at(globals_, word)) {
        word += digest_of(global->variable.name).low - global->variable.addresses.address;
        std::memcpy(&portable[offset], &word, sizeof word);
        offset += sizeof word - 1;
      }
    }
    text.add(bytes, portable);
  }

  graph_reading& result_;
  const global_list& globals_;
  range fixed_;
  std::map<std::pair<CUfunction, CUkernel>, known_kernel> kernels_;
};

}  // namespace

graph_reading read_back(CUgraph graph, const graph_entry& entry, const stage_record& stage,
                        const global_list& globals, range fixed_range) {
  graph_reading result;
  reader nodes(result, globals, fixed_range);
  const digests whole = entry.has_collectives ? nodes.read_kernels_of(graph, stage) : nodes.read_graph(graph);
  result.exact = whole[0];
  result.portable = whole[1];
  return result;
}

}  // namespace medusa
