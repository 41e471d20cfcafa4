#include "restore/graphs/node_launcher.hpp"

#include <functional>
#include <queue>

#include "restore/graphs/nodes.hpp"
#include "runtime/memory/gpu_crossing.hpp"
#include "support/scope_exit.hpp"

namespace medusa {
namespace {

// A topological order that always takes the oldest node that is ready. That is the order in which the program
// issued the work under stream capture, and so the one in which it runs without a graph.
std::vector<std::uint32_t> launch_order(const graph& model) {
  std::vector<std::vector<std::uint32_t>> successors(model.nodes.size());
  std::vector<std::uint32_t> waits_for(model.nodes.size());
  for (const edge& one : model.edges) {
    successors[one.from].push_back(one.to);
    ++waits_for[one.to];
  }
  std::priority_queue<std::uint32_t, std::vector<std::uint32_t>, std::greater<>> ready;
  for (std::uint32_t i = 0; i < waits_for.size(); ++i) {
    if (waits_for[i] == 0) ready.push(i);
  }
  std::vector<std::uint32_t> order;
  while (!ready.empty()) {
    order.push_back(ready.top());
    ready.pop();
    for (const std::uint32_t next : successors[order.back()]) {
      if (--waits_for[next] == 0) ready.push(next);
    }
  }
  return order;
}

struct stream_in_context {
  CUstream stream = nullptr;
  CUcontext context = nullptr;
};

// Makes all later work in `waiting` wait for all earlier work in `awaited`.
void order_after(const stream_in_context& waiting, const stream_in_context& awaited) {
  const context_scope recording(awaited.context);
  CUevent event = nullptr;
  MEDUSA_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  const scope_exit destroy([&] { MEDUSA_CLEAN(cuEventDestroy, event); });
  MEDUSA_CUDA(cuEventRecordWithFlags, event, awaited.stream, CU_EVENT_RECORD_DEFAULT);
  const context_scope in_waiting(waiting.context);
  MEDUSA_CUDA(cuStreamWaitEvent, waiting.stream, event, CU_EVENT_WAIT_DEFAULT);
}

class node_launcher {
 public:
  node_launcher(const restored_stage& stage, device_table& devices, memory_manager& memory, CUstream stream)
      : stage_(stage), devices_(devices), memory_(memory), home_{stream} {
    MEDUSA_CUDA(cuStreamGetCtx, stream, &home_.context);
  }

  void launch(graph& model) {
    for (const std::uint32_t number : launch_order(model)) std::visit(*this, model.nodes[number]);
  }

  void operator()(const empty_node&) const {}
  void operator()(child_node& node) { launch(node.child.front()); }
  void operator()(const collective_node&) const { fail("NCCL calls cannot be launched one by one"); }

  void operator()(kernel_node& node) {
    const CUDA_KERNEL_NODE_PARAMS kernel = kernels_.parameters_of(node, stage_);
    std::vector<CUlaunchAttribute> attributes;
    for (const node_attribute& saved : node.attributes) {
      // In a stream this would let the kernel overlap whichever node happens to come before it.
      if (saved.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) continue;
      CUlaunchAttribute& added = attributes.emplace_back();
      added.id = static_cast<CUlaunchAttributeID>(saved.id);
      saved.value.copy(added.value.pad, sizeof added.value.pad);
    }
    on_device(node.device, [&](CUstream stream) {
      const CUlaunchConfig config{kernel.gridDimX,       kernel.gridDimY,
                                  kernel.gridDimZ,       kernel.blockDimX,
                                  kernel.blockDimY,      kernel.blockDimZ,
                                  kernel.sharedMemBytes, stream,
                                  attributes.data(),     static_cast<unsigned>(attributes.size())};
      CUfunction function = kernel.func != nullptr ? kernel.func : reinterpret_cast<CUfunction>(kernel.kern);
      MEDUSA_CUDA(cuLaunchKernelEx, &config, function, kernel.kernelParams, kernel.extra);
    });
  }

  void operator()(const copy_node& node) {
    const CUDA_MEMCPY3D copy = copy_parameters(node, stage_);
    const transfer work = transfer_of(copy);
    const gpu_crossing crossing(memory_, devices_, work);
    on_device(node.device, [&](CUstream stream) {
      // Medusa's own calls pass no hook, so this does what the hooks do for a copy between GPUs.
      crossing.allow_imports();
      if (crossing.is_needed() && crossing.has_contexts())
        return check_status("a peer copy",
                            crossing.copy_as_peers(stream != nullptr ? stream : CU_STREAM_LEGACY));
      crossing.allow_access();
      // The 3D call limits the length of a row, which a linear copy may exceed.
      if (node.height == 1 && node.depth == 1) {
        MEDUSA_CUDA(cuMemcpyAsync, work.to.first_byte(), work.from.first_byte(), node.width, stream);
      } else {
        MEDUSA_CUDA(cuMemcpy3DAsync, &copy, stream);
      }
    });
  }

  void operator()(const fill_node& node) {
    on_device(node.device, [&](CUstream stream) {
      const std::uint64_t to = stage_.address(node.to);
      const std::uint32_t size = node.element_size;
      if (node.height == 1) {
        if (size == 1) return MEDUSA_CUDA(cuMemsetD8Async, to, node.value, node.width, stream);
        if (size == 2) return MEDUSA_CUDA(cuMemsetD16Async, to, node.value, node.width, stream);
        return MEDUSA_CUDA(cuMemsetD32Async, to, node.value, node.width, stream);
      }
      if (size == 1)
        return MEDUSA_CUDA(cuMemsetD2D8Async, to, node.pitch, node.value, node.width, node.height, stream);
      if (size == 2)
        return MEDUSA_CUDA(cuMemsetD2D16Async, to, node.pitch, node.value, node.width, node.height, stream);
      MEDUSA_CUDA(cuMemsetD2D32Async, to, node.pitch, node.value, node.width, node.height, stream);
    });
  }

  void operator()(const event_node& node) {
    CUevent event = stage_.events[node.event];
    // The record has no device for an event that the program binds by name.
    const event_record& record = stage_.record.events[node.event];
    on_device(record.name.empty() ? record.device : stage_.record.device, [&](CUstream stream) {
      if (node.waits) return MEDUSA_CUDA(cuStreamWaitEvent, stream, event, CU_EVENT_WAIT_DEFAULT);
      MEDUSA_CUDA(cuEventRecordWithFlags, event, stream, CU_EVENT_RECORD_DEFAULT);
    });
  }

 private:
  // A stream takes only the work of its own context. A node of another GPU goes into Medusa's stream on that
  // GPU, between two events that keep its place in the order.
  void on_device(std::uint32_t device, const std::function<void(CUstream)>& issue) {
    CUcontext context = stage_.contexts.at(device);
    std::optional<context_scope> scope;
    if (device != stage_.record.device) scope.emplace(context);
    if (context == home_.context) return issue(home_.stream);
    const stream_in_context other{devices_.stream(device), context};
    order_after(other, home_);
    issue(other.stream);
    order_after(home_, other);
  }

  const restored_stage& stage_;
  device_table& devices_;
  memory_manager& memory_;
  stream_in_context home_;
  kernel_parameter_buffer kernels_;
};

}  // namespace

void launch_nodes(graph& model, const restored_stage& stage, device_table& devices, memory_manager& memory,
                  CUstream stream) {
  node_launcher(stage, devices, memory, stream).launch(model);
}

}  // namespace medusa
