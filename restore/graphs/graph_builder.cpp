#include "restore/graphs/graph_builder.hpp"

#include <algorithm>

#include "support/scope_exit.hpp"

namespace medusa {
namespace {

constexpr std::size_t most_builder_graphs = 64;

bool has_children(const graph& model) {
  return std::ranges::any_of(model.nodes,
                             [](const node& one) { return std::holds_alternative<child_node>(one); });
}

// Raises each kernel's limit on dynamic shared memory to what it was at capture, and returns whether any was
// lower. A build can fail for that reason in two ways. The program may have lowered a limit since the stage
// was restored. Or the driver may check a CUkernel's node against the limit of its CUfunction.
bool raise_shared_memory_limits(const restored_stage& stage, device_table& devices) {
  constexpr CUfunction_attribute limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  bool raised = false;
  for (std::size_t i = 0; i < stage.kernels.size(); ++i) {
    const kernel_record& record = stage.record.kernels[i];
    int needed = 0;
    for (const function_attribute& one : record.attributes) {
      if (one.attribute == limit) needed = std::max(needed, static_cast<int>(one.value));
    }
    const auto [function, kernel] = stage.kernels[i];
    const CUdevice ordinal = devices.at(record.device).ordinal;
    int of_function = 0;
    int of_kernel = needed;
    MEDUSA_CUDA(cuFuncGetAttribute, &of_function, limit, function);
    if (kernel != nullptr) MEDUSA_CUDA(cuKernelGetAttribute, &of_kernel, limit, kernel, ordinal);
    if (of_function < needed) MEDUSA_CUDA(cuFuncSetAttribute, function, limit, needed);
    if (of_kernel < needed) MEDUSA_CUDA(cuKernelSetAttribute, limit, needed, kernel, ordinal);
    raised |= std::min(of_function, of_kernel) < needed;
  }
  return raised;
}

CUgraphExec instantiate_as_saved(CUgraph graph, const graph_entry& entry, device_table& devices,
                                 std::uint32_t device) {
  // cuGraphInstantiateWithFlags has no stream to upload on, so it refuses that flag.
  constexpr std::uint64_t upload = CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
  CUgraphExec exec = nullptr;
  MEDUSA_CUDA(cuGraphInstantiateWithFlags, &exec, graph, entry.instantiate_flags & ~upload);
  scope_exit destroy([&] { destroy_executable(exec); });
  if ((entry.instantiate_flags & upload) != 0) {
    MEDUSA_CUDA(cuGraphUpload, exec, devices.stream(device));
    MEDUSA_CUDA(cuStreamSynchronize, devices.stream(device));
  }
  destroy.dismiss();
  return exec;
}

}  // namespace

CUgraphExec graph_builder::instantiate(const restored_stage& stage, const graph_entry& entry,
                                       const std::function<CUgraph()>& write) {
  const context_scope scope(stage.contexts.at(stage.record.device));
  const auto attempt = [&] {
    CUgraph written = write();
    const auto real = [&] { return instantiate_as_saved(written, entry, devices_, stage.record.device); };
    return witness_ != nullptr ? witness_->instantiate(written, entry, stage.record, real) : real();
  };
  try {
    return attempt();
  } catch (const driver_error&) {
    if (!raise_shared_memory_limits(stage, devices_)) throw;
  }
  return attempt();
}

CUgraph graph_builder::write_builder_graph(const restored_stage& stage, const graph_entry& entry,
                                           graph* decoded) {
  if (decoded == nullptr) reader_.get_into(model_, entry, stage.record);
  graph& model = decoded != nullptr ? *decoded : model_;
  const std::pair shape{entry.shape, stage.record.device};
  if (const auto found = by_shape_.find(shape); found != by_shape_.end() && !has_children(model)) {
    try {
      rewrite_graph(found->second, model, stage);
      return found->second.graph.get();
    } catch (const driver_error&) {
      // The driver may refuse a change to a node that it would accept in a new one.
      by_shape_.erase(found);
    }
  }
  if (by_shape_.size() >= most_builder_graphs) by_shape_.clear();
  return (by_shape_[shape] = build_graph(model, stage)).graph.get();
}

CUgraphExec graph_builder::build(const restored_stage& stage, const graph_entry& entry, graph* decoded) {
  return instantiate(stage, entry, [&] { return write_builder_graph(stage, entry, decoded); });
}

CUgraphExec graph_builder::finish(const restored_stage& stage, const graph_entry& entry,
                                  partial_graph& partial) {
  return instantiate(stage, entry, [&] { return partial.complete(stage); });
}

CUgraph graph_builder::copy(const restored_stage& stage, const graph_entry& entry) {
  const context_scope scope(stage.contexts.at(stage.record.device));
  CUgraph clone = nullptr;
  MEDUSA_CUDA(cuGraphClone, &clone, write_builder_graph(stage, entry, nullptr));
  return clone;
}

}  // namespace medusa
