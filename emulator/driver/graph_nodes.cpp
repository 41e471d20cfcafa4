// Adding each type of node, and reading and changing its parameters.

#include <algorithm>

#include "emulator/driver/graph.hpp"
#include "emulator/driver/module.hpp"
#include "emulator/driver/quirks.hpp"
#include "emulator/driver/settings.hpp"
#include "emulator/driver/stream.hpp"

namespace medusa::emulator {
namespace {

struct conditional_handle : object_of<object_kind::conditional, CUgraphConditionalHandle> {
  CUgraph home = nullptr;
  std::optional<unsigned> default_value;
};

// The arguments that all the calls which add a node share.
class insertion {
 public:
  insertion(CUgraphNode* result, CUgraph target, const CUgraphNode* dependencies, std::size_t count,
            const CUgraphEdgeData* edges = nullptr)
      : result_(given(result)),
        target_(find_graph(target)),
        dependencies_(dependencies),
        count_(count),
        edges_(edges) {}

  void add(shared_work content) const {
    const bool is_memory =
        content->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC || content->type == CU_GRAPH_NODE_TYPE_MEM_FREE;
    require(!is_memory || !target_->implicit, "a nested graph cannot have memory nodes",
            CUDA_ERROR_NOT_SUPPORTED);
    result_ = target_->add(std::move(content), dependencies_, edges_, count_).handle();
  }

 private:
  CUgraphNode& result_;
  std::shared_ptr<graph> target_;
  const CUgraphNode* dependencies_;
  std::size_t count_;
  const CUgraphEdgeData* edges_;
};

shared_work make_event_node(CUgraphNodeType type, CUevent handle) {
  return std::make_shared<event_work>(type, find<event>(handle, CUDA_ERROR_INVALID_VALUE)->handle());
}

void set_event(CUgraphNode handle, CUgraphNodeType type, CUevent event) {
  const auto target = find_node(handle);
  target->content = make_event_node(target->as<event_work>(type).type, event);
}

std::shared_ptr<context> live_context(CUcontext handle) {
  auto found = find_context(handle);
  found->check();
  return found;
}

shared_work make_conditional(CUDA_CONDITIONAL_NODE_PARAMS& parameters, CUgraph home) {
  const auto condition = find<conditional_handle>(parameters.handle, CUDA_ERROR_INVALID_VALUE);
  require(condition->home == home, "the handle is another graph's");
  live_context(parameters.ctx);
  const unsigned most = parameters.type == CU_GRAPH_COND_TYPE_IF      ? 2
                        : parameters.type == CU_GRAPH_COND_TYPE_WHILE ? 1
                                                                      : 1 << 16;
  require(parameters.size >= 1 && parameters.size <= most, "wrong number of bodies");
  auto result = std::make_shared<nested_work>(CU_GRAPH_NODE_TYPE_CONDITIONAL);
  result->branching = parameters.type;
  result->condition = condition->default_value;
  for (unsigned body = 0; body < parameters.size; ++body) {
    const auto created = create<graph>();
    created->implicit = true;
    result->graphs.push_back(created->handle());
  }
  parameters.phGraph_out = result->graphs.data();
  return result;
}

void replace_attributes(node& target, const kernel_attributes& attributes) {
  const auto changed = std::make_shared<kernel_work>(target.as<kernel_work>());
  changed->attributes = attributes;
  changed->validate();
  target.content = changed;
}

// The arguments of another function might not fit, so a change of function gets the new ones.
shared_work with_arguments_of(const kernel_work& before, const shared_work& after) {
  const auto result = std::make_shared<kernel_work>(static_cast<const kernel_work&>(*after));
  if (result->target == before.target) result->arguments = before.arguments;
  return result;
}

bool has_getter(CUkernelNodeAttrID id) {
  switch (id) {
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: return !has(quirk::no_serialization_getter);
    case CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION: return !has(quirk::no_preferred_cluster_getter);
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: return settings().misbehaves != misbehaviour::hidden_cluster;
    default: return true;
  }
}

// Makes the function's cluster size an attribute of the node, which then outlasts a change of function.
void take_over_cluster(kernel_work& launch) {
  const auto [x, y, z] = launch.implied_cluster;
  if (x != 0 && launch.attributes.get(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim.x == 0)
    launch.attributes.set(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, {.clusterDim = {x, y, z}});
}

}  // namespace

shared_work make_node(CUgraphNodeParams& from, CUgraph home, const kernel_work* replaced) {
  require(from.reserved0[0] == 0 && from.reserved0[1] == 0 && from.reserved0[2] == 0 && from.reserved2 == 0,
          "reserved fields must be 0");
  switch (from.type) {
    case CU_GRAPH_NODE_TYPE_KERNEL: {
      const auto& kernel = from.kernel;
      return make_kernel_node({kernel.func, kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ,
                               kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ, kernel.sharedMemBytes,
                               kernel.kernelParams, kernel.extra, kernel.kern, kernel.ctx},
                              replaced);
    }
    // cuda.h does not say that a null context means the current one, but NVIDIA's own tests rely on it.
    case CU_GRAPH_NODE_TYPE_MEMCPY:
      return make_copy(from.memcpy.copyParams, context_or_current(from.memcpy.copyCtx));
    case CU_GRAPH_NODE_TYPE_MEMSET: {
      const auto& fill = from.memset;
      return make_fill({fill.dst, fill.pitch, fill.value, fill.elementSize, fill.width, fill.height},
                       context_or_current(fill.ctx));
    }
    case CU_GRAPH_NODE_TYPE_HOST: return make_host_call(from.host.fn, from.host.userData);
    case CU_GRAPH_NODE_TYPE_GRAPH:
      if (from.graph.ownership != CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE)
        not_emulated("moving a graph into a child node");
      return make_child(*find_graph(from.graph.graph));
    case CU_GRAPH_NODE_TYPE_EMPTY: return std::make_shared<work>(from.type);
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT: return make_event_node(from.type, from.eventWait.event);
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD: return make_event_node(from.type, from.eventRecord.event);
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC: {
      CUDA_MEM_ALLOC_NODE_PARAMS parameters{from.alloc.poolProps, from.alloc.accessDescs,
                                            from.alloc.accessDescCount, from.alloc.bytesize};
      shared_work result = make_allocation(parameters);
      from.alloc.dptr = parameters.dptr;
      return result;
    }
    case CU_GRAPH_NODE_TYPE_MEM_FREE: return make_free_node(from.free.dptr);
    case CU_GRAPH_NODE_TYPE_CONDITIONAL: return make_conditional(from.conditional, home);
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
      return make_batch(live_context(from.memOp.ctx), from.memOp.paramArray, from.memOp.count,
                        from.memOp.flags);
    default: not_emulated("external semaphore nodes");
  }
}

shared_work make_kernel_node(const CUDA_KERNEL_NODE_PARAMS& parameters, const kernel_work* replaced) {
  require(parameters.func != nullptr || parameters.kern != nullptr, "the node names no function or kernel");
  // `ctx` counts only when there is no `func`. A function runs in its own context, whichever is current.
  auto runner = context_or_current(parameters.func == nullptr ? parameters.ctx : nullptr);
  if (const auto named = find_if_live<function>(parameters.func)) runner = named->owner;
  const auto result = make_kernel(parameters, runner);
  if (replaced != nullptr) result->attributes = replaced->attributes;
  if (has(quirk::node_keeps_compiled_cluster)) take_over_cluster(*result);
  result->validate();
  return result;
}

namespace api {

using std::size_t;

void graph_add_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after,
                    const CUgraphEdgeData* edges, size_t count, CUgraphNodeParams* parameters) {
  insertion(result, target, after, count, edges).add(make_node(given(parameters), target, nullptr));
}

void graph_node_set_params(CUgraphNode handle, CUgraphNodeParams* parameters) {
  const auto target = find_node(handle);
  const CUgraphNodeType type = given(parameters).type;
  require(type == target->content->type, "the node is of another type");
  require(type <= CU_GRAPH_NODE_TYPE_EVENT_RECORD, "this type of node cannot be changed",
          CUDA_ERROR_NOT_SUPPORTED);
  shared_work changed = make_node(*parameters, nullptr,
                                  type == CU_GRAPH_NODE_TYPE_KERNEL ? &target->as<kernel_work>() : nullptr);
  target->on_retire();  // destroys the graph that a child node had
  target->content = std::move(changed);
}

void graph_add_empty_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count) {
  insertion(result, target, after, count).add(std::make_shared<work>(CU_GRAPH_NODE_TYPE_EMPTY));
}

void graph_add_kernel_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                           const CUDA_KERNEL_NODE_PARAMS* parameters) {
  insertion(result, target, after, count).add(make_kernel_node(given(parameters), nullptr));
  find_graph(target)->last_added_kernel = *result;
}

void graph_kernel_node_get_params(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS* parameters) {
  const auto& launch = find_node(handle)->as<kernel_work>();
  const function& target = *launch.target;
  void** arguments = launch.arguments->pointers.data();
  const bool packed = launch.arguments->packed;
  const bool hides_function = launch.through_kernel && has(quirk::node_names_only_kernel);
  given(parameters) = {hides_function ? nullptr : target.handle(),
                       launch.grid[0],
                       launch.grid[1],
                       launch.grid[2],
                       launch.block[0],
                       launch.block[1],
                       launch.block[2],
                       launch.shared_bytes,
                       packed ? nullptr : arguments,
                       packed ? arguments : nullptr,
                       target.origin ? target.origin->handle() : nullptr,
                       target.owner->handle()};
}

void graph_kernel_node_set_params(CUgraphNode handle, const CUDA_KERNEL_NODE_PARAMS* parameters) {
  const auto target = find_node(handle);
  const auto& before = target->as<kernel_work>();
  shared_work changed = make_kernel_node(given(parameters), &before);
  if (settings().misbehaves == misbehaviour::stale_argument) changed = with_arguments_of(before, changed);
  target->content = std::move(changed);
}

void graph_kernel_node_get_attribute(CUgraphNode handle, CUkernelNodeAttrID id,
                                     CUkernelNodeAttrValue* value) {
  require(has_getter(id), "this driver does not tell that attribute");
  given(value) = find_node(handle)->as<kernel_work>().attributes.get(id);
}

void graph_kernel_node_set_attribute(CUgraphNode handle, CUkernelNodeAttrID id,
                                     const CUkernelNodeAttrValue* value) {
  const auto target = find_node(handle);
  kernel_attributes attributes = target->as<kernel_work>().attributes;
  attributes.set(id, given(value));
  replace_attributes(*target, attributes);
}

void graph_kernel_node_copy_attributes(CUgraphNode to, CUgraphNode from) {
  replace_attributes(*find_node(to), find_node(from)->as<kernel_work>().attributes);
}

void graph_add_memcpy_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                           const CUDA_MEMCPY3D* shape, CUcontext user) {
  insertion(result, target, after, count).add(make_copy(given(shape), live_context(user)));
}

void graph_memcpy_node_get_params(CUgraphNode handle, CUDA_MEMCPY3D* shape) {
  given(shape) = find_node(handle)->as<copy_work>().shape;
}

void graph_memcpy_node_set_params(CUgraphNode handle, const CUDA_MEMCPY3D* shape) {
  const auto target = find_node(handle);
  target->content = make_copy(given(shape), target->as<copy_work>().user);
}

void graph_add_memset_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                           const CUDA_MEMSET_NODE_PARAMS* shape, CUcontext user) {
  insertion(result, target, after, count).add(make_fill(given(shape), live_context(user)));
}

void graph_memset_node_get_params(CUgraphNode handle, CUDA_MEMSET_NODE_PARAMS* shape) {
  given(shape) = find_node(handle)->as<fill_work>().shape;
}

void graph_memset_node_set_params(CUgraphNode handle, const CUDA_MEMSET_NODE_PARAMS* shape) {
  const auto target = find_node(handle);
  target->content = make_fill(given(shape), target->as<fill_work>().user);
}

void graph_add_host_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                         const CUDA_HOST_NODE_PARAMS* call) {
  const CUDA_HOST_NODE_PARAMS& callback = given(call);
  insertion(result, target, after, count).add(make_host_call(callback.fn, callback.userData));
}

void graph_host_node_get_params(CUgraphNode handle, CUDA_HOST_NODE_PARAMS* call) {
  given(call) = find_node(handle)->as<host_work>().callback;
}

void graph_host_node_set_params(CUgraphNode handle, const CUDA_HOST_NODE_PARAMS* call) {
  const CUDA_HOST_NODE_PARAMS& callback = given(call);
  const auto target = find_node(handle);
  require(target->content->type == CU_GRAPH_NODE_TYPE_HOST, "the node is of another type");
  target->content = make_host_call(callback.fn, callback.userData);
}

void graph_add_child_graph_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                                CUgraph child) {
  insertion(result, target, after, count).add(make_child(*find_graph(child)));
}

void graph_child_graph_node_get_graph(CUgraphNode handle, CUgraph* child) {
  given(child) = find_node(handle)->as<nested_work>(CU_GRAPH_NODE_TYPE_GRAPH).graphs[0];
}

void graph_add_event_record_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                                 CUevent event) {
  insertion(result, target, after, count).add(make_event_node(CU_GRAPH_NODE_TYPE_EVENT_RECORD, event));
}

void graph_add_event_wait_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                               CUevent event) {
  insertion(result, target, after, count).add(make_event_node(CU_GRAPH_NODE_TYPE_WAIT_EVENT, event));
}

void graph_event_record_node_get_event(CUgraphNode handle, CUevent* event) {
  given(event) = find_node(handle)->as<event_work>(CU_GRAPH_NODE_TYPE_EVENT_RECORD).event;
}

void graph_event_wait_node_get_event(CUgraphNode handle, CUevent* event) {
  given(event) = find_node(handle)->as<event_work>(CU_GRAPH_NODE_TYPE_WAIT_EVENT).event;
}

void graph_event_record_node_set_event(CUgraphNode handle, CUevent event) {
  set_event(handle, CU_GRAPH_NODE_TYPE_EVENT_RECORD, event);
}
void graph_event_wait_node_set_event(CUgraphNode handle, CUevent event) {
  set_event(handle, CU_GRAPH_NODE_TYPE_WAIT_EVENT, event);
}

void graph_add_mem_alloc_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                              CUDA_MEM_ALLOC_NODE_PARAMS* parameters) {
  insertion(result, target, after, count).add(make_allocation(given(parameters)));
}

void graph_mem_alloc_node_get_params(CUgraphNode handle, CUDA_MEM_ALLOC_NODE_PARAMS* parameters) {
  given(parameters) = find_node(handle)->as<allocation_work>().parameters;
}

void graph_add_mem_free_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                             CUdeviceptr address) {
  insertion(result, target, after, count).add(make_free_node(address));
}

void graph_mem_free_node_get_params(CUgraphNode handle, CUdeviceptr* address) {
  given(address) = find_node(handle)->as<free_work>().address;
}

void graph_add_batch_mem_op_node(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                                 const CUDA_BATCH_MEM_OP_NODE_PARAMS* parameters) {
  const CUDA_BATCH_MEM_OP_NODE_PARAMS& batch = given(parameters);
  insertion(result, target, after, count)
      .add(make_batch(live_context(batch.ctx), batch.paramArray, batch.count, batch.flags));
}

void graph_batch_mem_op_node_get_params(CUgraphNode handle, CUDA_BATCH_MEM_OP_NODE_PARAMS* parameters) {
  const auto& batch = find_node(handle)->as<batch_work>();
  given(parameters) = {batch.user->handle(), static_cast<unsigned>(batch.operations.size()),
                       const_cast<CUstreamBatchMemOpParams*>(batch.operations.data()), 0};
}

void graph_conditional_handle_create(CUgraphConditionalHandle* handle, CUgraph home, CUcontext owner,
                                     unsigned default_value, unsigned flags) {
  CUgraphConditionalHandle& result = given(handle);
  require(flags <= CU_GRAPH_COND_ASSIGN_DEFAULT, "unknown flags");
  const auto target = find_graph(home);
  const auto created = create<conditional_handle>(live_context(owner));
  created->home = target->handle();
  if (flags == CU_GRAPH_COND_ASSIGN_DEFAULT) created->default_value = default_value;
  result = created->handle();
}

}  // namespace api
}  // namespace medusa::emulator
