#include "restore/unstaged/graph_description.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "runtime/graphs/live_nodes.hpp"

namespace medusa {
namespace {

template <typename... Values>
void add(std::string& bytes, const Values&... values) {
  static_assert((std::has_unique_object_representations_v<Values> && ...), "padding would be compared");
  // NOLINTBEGIN(bugprone-sizeof-expression): a handle stands for itself
  std::array<char, (sizeof values + ...)> packed{};
  char* next = packed.data();
  ((next = std::copy_n(reinterpret_cast<const char*>(&values), sizeof values, next)), ...);
  // NOLINTEND(bugprone-sizeof-expression)
  bytes.append(packed.data(), packed.size());
}

// A driver may know attributes that are newer than these headers.
std::vector<live::attribute_layout> attributes_in_driver(CUgraphNode kernel) {
  constexpr int ids_to_try = 32;
  std::vector<live::attribute_layout> all(live::node_attributes.begin(), live::node_attributes.end());
  for (int number = live::node_attributes.back().id + 1; number < ids_to_try; ++number) {
    const auto id = static_cast<CUlaunchAttributeID>(number);
    CUlaunchAttributeValue value{};
    if (MEDUSA_TRY(cuGraphKernelNodeGetAttribute, kernel, id, &value) == CUDA_SUCCESS)
      all.push_back({id, sizeof value});
  }
  return all;
}

class describer {
 public:
  describer(graph_description& result, const std::function<bool(const digest&)>& is_wanted)
      : result_(result), outline_(result.outline), is_wanted_(is_wanted) {
    MEDUSA_CUDA(cuCtxGetDevice, &ordinal_);
    add(outline_, context_);
  }

  // A kernel's attributes take six times the driver calls of all else, so they come last.
  void describe(CUgraph graph) {
    add_nodes(graph);
    end_step();
    if (has_stopped_) return;
    for (const auto& [one, nodes] : graphs_) add_edges(one, nodes);
    end_step();
    for (std::size_t done = 0; done < kernels_.size() && !has_stopped_;) {
      const auto& [node, function] = kernels_[done++];
      add_attributes(node, function->required_cluster);
      if (std::has_single_bit(done)) end_step();
    }
    end_step();
    if (!has_stopped_) result_.whole = result_.steps.back();
  }

 private:
  struct known_function {
    std::vector<parameter> parameters;
    live::cluster_size required_cluster{};
  };

  void end_step() {
    if (has_stopped_) return;
    const auto news = [](std::string_view bytes, std::size_t& seen) {
      return bytes.substr(std::exchange(seen, bytes.size()));
    };
    const digest so_far = result_.steps.empty() ? digest{} : result_.steps.back();
    result_.steps.push_back(
        chain(chain(so_far, news(outline_, outline_seen_)), news(result_.contents, contents_seen_)));
    has_stopped_ = !is_wanted_(result_.steps.back());
  }

  // Each step is as long as all before it, so at most twice the nodes up to a difference are read.
  void add_nodes(CUgraph graph) {
    std::vector<CUgraphNode> nodes = live::nodes_of(graph);
    add(outline_, nodes.size());
    for (CUgraphNode one : nodes) {
      if (std::has_single_bit(result_.nodes.size())) end_step();
      if (has_stopped_) return;
      add_node(one);
    }
    graphs_.emplace_back(graph, std::move(nodes));
  }

  void add_edges(CUgraph graph, const std::vector<CUgraphNode>& nodes) {
    const live::graph_edges edges = live::edges_of(graph, nodes);
    add(outline_, edges.all.size(), edges.joins.size());
    for (const edge& one : edges.all) add(outline_, one);
    for (const std::uint32_t number : edges.joins) add(outline_, number);
  }

  void add_node(CUgraphNode handle) {
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
    MEDUSA_CUDA(cuGraphNodeGetType, handle, &type);
    add(outline_, type);
    result_.nodes.push_back(handle);
    switch (type) {
      case CU_GRAPH_NODE_TYPE_EMPTY: return;
      case CU_GRAPH_NODE_TYPE_KERNEL: return add_kernel(handle);
      case CU_GRAPH_NODE_TYPE_MEMCPY: return add_copy(handle);
      case CU_GRAPH_NODE_TYPE_MEMSET: return add_fill(handle);
      case CU_GRAPH_NODE_TYPE_EVENT_RECORD: return add_event(handle, false);
      case CU_GRAPH_NODE_TYPE_WAIT_EVENT: return add_event(handle, true);
      case CU_GRAPH_NODE_TYPE_GRAPH: return add_child(handle);
      default: fail("it has a kind of node that Medusa does not prepare");
    }
  }

  // Adds a function, and at its first use also its current attributes.
  const known_function& add_function(CUfunction function, CUkernel kernel) {
    add(outline_, function, kernel);
    const auto [known, is_new] = functions_.try_emplace({function, kernel});
    if (!is_new) return known->second;
    for (const CUfunction_attribute which : live::settable_attributes) {
      int own = 0;
      int of_kernel = 0;
      if (!live::has_attribute("cuFuncGetAttribute", MEDUSA_TRY(cuFuncGetAttribute, &own, which, function)))
        continue;
      if (kernel != nullptr) MEDUSA_CUDA(cuKernelGetAttribute, &of_kernel, which, kernel, ordinal_);
      add(outline_, which, own, of_kernel);
    }
    return known->second = {live::parameters_of(function), live::required_cluster(function, kernel)};
  }

  void add_kernel(CUgraphNode handle) {
    CUDA_KERNEL_NODE_PARAMS launch{};
    MEDUSA_CUDA(cuGraphKernelNodeGetParams, handle, &launch);
    if (launch.ctx == nullptr) launch.ctx = context_;
    if (launch.func == nullptr) {
      if (launch.ctx != context_) fail("it has a kernel in another context");
      MEDUSA_CUDA(cuKernelGetFunction, &launch.func, launch.kern);
    }
    const known_function& function = add_function(launch.func, launch.kern);
    const std::vector<parameter>& parameters = function.parameters;
    add(outline_, launch.ctx, launch.gridDimX, launch.gridDimY, launch.gridDimZ, launch.blockDimX,
        launch.blockDimY, launch.blockDimZ, launch.sharedMemBytes);

    std::string& contents = result_.contents;
    if (launch.kernelParams != nullptr) {
      for (std::size_t i = 0; i < parameters.size(); ++i)
        contents.append(static_cast<const char*>(launch.kernelParams[i]), parameters[i].size);
    } else if (const auto packed =
                   launch.extra != nullptr ? live::packed_arguments(launch.extra) : std::nullopt) {
      contents += *packed;
    } else if (launch.extra != nullptr || !parameters.empty()) {
      fail("the driver does not tell a kernel's arguments");
    }
    add(outline_, launch.kernelParams == nullptr && !parameters.empty(), contents.size());
    kernels_.emplace_back(handle, &function);
  }

  // Most attributes are zero, and those are left out.
  void add_attributes(CUgraphNode handle, const live::cluster_size& required) {
    static constexpr CUlaunchAttributeValue zero{};
    static const auto& attributes = *new std::vector(attributes_in_driver(handle));
    for (const auto& [id, bytes] : attributes) {
      const auto value = live::attribute_of(handle, id, required);
      if (!value || std::equal(value->pad, value->pad + bytes, zero.pad)) continue;
      add(outline_, id);
      outline_.append(value->pad, bytes);
    }
    add(outline_, CU_LAUNCH_ATTRIBUTE_IGNORE);
  }

  void add_copy(CUgraphNode handle) {
    result_.transfers.push_back(handle);
    CUDA_MEMCPY3D copy{};
    MEDUSA_CUDA(cuGraphMemcpyNodeGetParams, handle, &copy);
    if (copy.srcMemoryType == CU_MEMORYTYPE_ARRAY || copy.dstMemoryType == CU_MEMORYTYPE_ARRAY)
      fail("it copies to or from a CUDA array");
    add(outline_, copy.srcMemoryType, copy.srcXInBytes, copy.srcY, copy.srcZ, copy.srcPitch, copy.srcHeight,
        copy.dstMemoryType, copy.dstXInBytes, copy.dstY, copy.dstZ, copy.dstPitch, copy.dstHeight,
        copy.WidthInBytes, copy.Height, copy.Depth);
    const std::uint64_t from =
        copy.srcMemoryType == CU_MEMORYTYPE_HOST ? address_of(copy.srcHost) : copy.srcDevice;
    const std::uint64_t to =
        copy.dstMemoryType == CU_MEMORYTYPE_HOST ? address_of(copy.dstHost) : copy.dstDevice;
    add(result_.contents, from, to);
  }

  void add_fill(CUgraphNode handle) {
    result_.transfers.push_back(handle);
    CUDA_MEMSET_NODE_PARAMS fill{};
    MEDUSA_CUDA(cuGraphMemsetNodeGetParams, handle, &fill);
    add(outline_, fill.pitch, fill.elementSize, fill.width, fill.height);
    add(result_.contents, fill.dst, fill.value);
  }

  void add_event(CUgraphNode handle, bool waits) {
    CUevent event = nullptr;
    if (waits) {
      MEDUSA_CUDA(cuGraphEventWaitNodeGetEvent, handle, &event);
    } else {
      MEDUSA_CUDA(cuGraphEventRecordNodeGetEvent, handle, &event);
    }
    add(outline_, event_numbers_.try_emplace(event, event_numbers_.size()).first->second);
    result_.events.push_back({result_.nodes.size() - 1, waits, event});
  }

  void add_child(CUgraphNode handle) {
    CUgraph child = nullptr;
    MEDUSA_CUDA(cuGraphChildGraphNodeGetGraph, handle, &child);
    result_.has_children = true;
    add_nodes(child);
  }

  graph_description& result_;
  std::string& outline_;
  const std::function<bool(const digest&)>& is_wanted_;
  bool has_stopped_ = false;
  std::size_t outline_seen_ = 0;
  std::size_t contents_seen_ = 0;
  std::vector<std::pair<CUgraph, std::vector<CUgraphNode>>> graphs_;
  std::vector<std::pair<CUgraphNode, const known_function*>> kernels_;
  CUcontext context_ = current_context();
  CUdevice ordinal_ = 0;
  std::map<std::pair<CUfunction, CUkernel>, known_function> functions_;
  std::map<CUevent, std::size_t> event_numbers_;
};

}  // namespace

graph_description describe_graph(CUgraph graph, std::uint64_t flags,
                                 const std::function<bool(const digest&)>& is_wanted) {
  graph_description result;
  add(result.outline, flags);
  describer(result, is_wanted).describe(graph);
  return result;
}

}  // namespace medusa
