#include "restore/graphs/nodes.hpp"

#include <algorithm>
#include <map>

#include "runtime/memory/gpu_crossing.hpp"
#include "runtime/process.hpp"
#include "support/scope_exit.hpp"

namespace medusa {
namespace {

// Adds a node if `handle` is null, and otherwise gives that node the model's parameters.
class node_writer {
 public:
  node_writer(CUgraph graph, const restored_stage& stage) : graph_(graph), stage_(stage) {}

  void operator()(CUgraphNode& handle, const empty_node&) const {
    if (handle == nullptr) MEDUSA_CUDA(cuGraphAddEmptyNode, &handle, graph_, nullptr, 0);
  }

  void operator()(CUgraphNode& handle, kernel_node& node) {
    const CUDA_KERNEL_NODE_PARAMS launch = kernels_.parameters_of(node, stage_);
    std::optional<context_scope> scope;
    if (node.device != stage_.record.device) scope.emplace(context(node.device));
    if (handle != nullptr) {
      MEDUSA_CUDA(cuGraphKernelNodeSetParams, handle, &launch);
    } else {
      MEDUSA_CUDA(cuGraphAddKernelNode, &handle, graph_, nullptr, 0, &launch);
    }
    // The driver does not promise that a node keeps its attributes when it gets another kernel, so they are
    // always set.
    for (const node_attribute& attribute : node.attributes) {
      CUlaunchAttributeValue value{};
      attribute.value.copy(value.pad, sizeof value.pad);
      MEDUSA_CUDA(cuGraphKernelNodeSetAttribute, handle, static_cast<CUkernelNodeAttrID>(attribute.id),
                  &value);
    }
  }

  void operator()(CUgraphNode& handle, const copy_node& node) const {
    const CUDA_MEMCPY3D copy = copy_parameters(node, stage_);
    // The hooks gave the GPUs access to each other's buffers when the program added this node.
    const transfer work = transfer_of(copy);
    const gpu_crossing crossing(stage_.process->memory, stage_.process->devices, work);
    crossing.allow_imports();
    crossing.allow_access();
    if (handle != nullptr) return MEDUSA_CUDA(cuGraphMemcpyNodeSetParams, handle, &copy);
    MEDUSA_CUDA(cuGraphAddMemcpyNode, &handle, graph_, nullptr, 0, &copy, context(node.device));
  }

  void operator()(CUgraphNode& handle, const fill_node& node) const {
    const CUDA_MEMSET_NODE_PARAMS fill{stage_.address(node.to), node.pitch, node.value,
                                       node.element_size,       node.width, node.height};
    if (handle != nullptr) return MEDUSA_CUDA(cuGraphMemsetNodeSetParams, handle, &fill);
    MEDUSA_CUDA(cuGraphAddMemsetNode, &handle, graph_, nullptr, 0, &fill, context(node.device));
  }

  void operator()(CUgraphNode& handle, const event_node& node) const {
    CUevent event = stage_.events[node.event];
    if (handle != nullptr && node.waits) return MEDUSA_CUDA(cuGraphEventWaitNodeSetEvent, handle, event);
    if (handle != nullptr) return MEDUSA_CUDA(cuGraphEventRecordNodeSetEvent, handle, event);
    if (node.waits) return MEDUSA_CUDA(cuGraphAddEventWaitNode, &handle, graph_, nullptr, 0, event);
    MEDUSA_CUDA(cuGraphAddEventRecordNode, &handle, graph_, nullptr, 0, event);
  }

  void operator()(CUgraphNode& handle, child_node& node) const {
    const built_graph child = build_graph(node.child.front(), stage_);
    MEDUSA_CUDA(cuGraphAddChildGraphNode, &handle, graph_, nullptr, 0, child.graph.get());
  }

  void operator()(CUgraphNode&, const collective_node&) const {}

  void write(std::vector<CUgraphNode>& handles, graph& model) {
    for (std::size_t i = 0; i < model.nodes.size(); ++i) {
      std::visit([&](auto& node) { (*this)(handles.at(i), node); }, model.nodes[i]);
    }
  }

 private:
  [[nodiscard]] CUcontext context(std::uint32_t device) const { return stage_.contexts.at(device); }

  CUgraph graph_;
  const restored_stage& stage_;
  kernel_parameter_buffer kernels_;
};

}  // namespace

CUDA_KERNEL_NODE_PARAMS kernel_parameter_buffer::parameters_of(kernel_node& node,
                                                               const restored_stage& stage) {
  const kernel_record& record = stage.record.kernels[node.kernel];
  CUDA_KERNEL_NODE_PARAMS launch{nullptr,       node.grid[0],  node.grid[1],  node.grid[2],
                                 node.block[0], node.block[1], node.block[2], node.shared_bytes};
  if (record.is_library_kernel) {
    launch.kern = stage.kernels[node.kernel].in_library;
    launch.ctx = stage.contexts.at(node.device);
  } else {
    launch.func = stage.kernels[node.kernel].function;
  }
  stage.apply(node.patches, node.arguments);
  size_ = node.arguments.size();
  if (node.packed) {
    pointers_ = {CU_LAUNCH_PARAM_BUFFER_POINTER, node.arguments.data(), CU_LAUNCH_PARAM_BUFFER_SIZE, &size_,
                 CU_LAUNCH_PARAM_END};
    launch.extra = pointers_.data();
  } else if (!record.parameters.empty()) {
    pointers_.resize(record.parameters.size());
    std::ranges::transform(record.parameters, pointers_.begin(),
                           [&](const parameter& one) { return &node.arguments[one.offset]; });
    launch.kernelParams = pointers_.data();
  }
  return launch;
}

CUDA_MEMCPY3D copy_parameters(const copy_node& node, const restored_stage& stage) {
  const auto& [from, to] = std::tie(node.from, node.to);
  CUDA_MEMCPY3D copy{.srcXInBytes = from.x,
                     .srcY = from.y,
                     .srcZ = from.z,
                     .srcMemoryType = static_cast<CUmemorytype>(from.memory_type),
                     .srcPitch = from.pitch,
                     .srcHeight = from.height,
                     .dstXInBytes = to.x,
                     .dstY = to.y,
                     .dstZ = to.z,
                     .dstMemoryType = static_cast<CUmemorytype>(to.memory_type),
                     .dstPitch = to.pitch,
                     .dstHeight = to.height,
                     .WidthInBytes = node.width,
                     .Height = node.height,
                     .Depth = node.depth};
  if (copy.srcMemoryType == CU_MEMORYTYPE_HOST) {
    copy.srcHost = pointer_to(stage.address(from.base));
  } else {
    copy.srcDevice = stage.address(from.base);
  }
  if (copy.dstMemoryType == CU_MEMORYTYPE_HOST) {
    copy.dstHost = pointer_to(stage.address(to.base));
  } else {
    copy.dstDevice = stage.address(to.base);
  }
  return copy;
}

built_graph empty_graph_for(const graph& model) {
  CUgraph handle = nullptr;
  MEDUSA_CUDA(cuGraphCreate, &handle, 0);
  return {owned_graph(handle), std::vector<CUgraphNode>(model.nodes.size())};
}

void add_missing_nodes(built_graph& built, graph& model, const restored_stage& stage,
                       const std::vector<std::uint32_t>& numbers) {
  node_writer writer(built.graph.get(), stage);
  for (const std::uint32_t number : numbers) {
    if (built.nodes.at(number) != nullptr) continue;
    CUgraphNode added = nullptr;
    // A node that lacks some of its attributes must not stay, since a later call would take it as done.
    scope_exit remove([&] {
      if (added != nullptr) MEDUSA_CLEAN(cuGraphDestroyNode, added);
    });
    std::visit([&](auto& node) { writer(added, node); }, model.nodes[number]);
    remove.dismiss();
    built.nodes[number] = added;
  }
}

built_graph add_nodes(graph& model, const restored_stage& stage) {
  built_graph built = empty_graph_for(model);
  node_writer(built.graph.get(), stage).write(built.nodes, model);
  return built;
}

built_graph build_graph(graph& model, const restored_stage& stage) {
  built_graph built = add_nodes(model, stage);
  std::vector<live_edge> edges;
  edges.reserve(model.edges.size());
  for (const edge& one : model.edges) edges.push_back({built.nodes[one.from], built.nodes[one.to], one});
  add_edges(built.graph.get(), edges);
  return built;
}

void rewrite_graph(const built_graph& built, graph& model, const restored_stage& stage) {
  std::vector<CUgraphNode> handles = built.nodes;
  node_writer(built.graph.get(), stage).write(handles, model);
}

// Drivers 580 to 610 give every edge of a call the data of its first, so each call has one kind of edge.
void add_edges(CUgraph graph, const std::vector<live_edge>& edges) {
  struct ends {
    std::vector<CUgraphNode> from;
    std::vector<CUgraphNode> to;
  };
  std::map<edge, ends> by_data;
  for (const live_edge& one : edges) {
    ends& same = by_data[{0, 0, one.saved.from_port, one.saved.to_port, one.saved.type}];
    same.from.push_back(one.from);
    same.to.push_back(one.to);
  }
  for (const auto& [kind, same] : by_data) {
    const CUgraphEdgeData data{static_cast<unsigned char>(kind.from_port),
                               static_cast<unsigned char>(kind.to_port),
                               static_cast<unsigned char>(kind.type)};
    const std::vector<CUgraphEdgeData> repeated(same.from.size(), data);
    MEDUSA_CUDA(cuGraphAddDependencies, graph, same.from.data(), same.to.data(),
                kind == edge{} ? nullptr : repeated.data(), same.from.size());
  }
}

}  // namespace medusa
