// Changing an executable graph. Its nodes are always named by those of the graph that it was made from.

#include <algorithm>

#include "emulator/driver/graph_exec.hpp"
#include "emulator/driver/module.hpp"

namespace medusa::emulator {
namespace {

// Launches that are already queued keep the old parameters.
snapshot& contents_to_change(CUgraphExec handle) {
  graph_exec& exec = *find_exec(handle);
  if (exec.contents.use_count() > 1) exec.contents = std::make_shared<snapshot>(*exec.contents);
  return *exec.contents;
}

step& step_of(CUgraphExec handle, CUgraphNode source) {
  std::vector<step>& steps = contents_to_change(handle).steps;
  // In a chain, which most graphs are, a node's step is at the node's own position.
  const std::size_t guess = find_node(source)->position;
  const auto matches = [&](const step& one) { return one.source == source; };
  if (guess < steps.size() && matches(steps[guess])) return steps[guess];
  const auto found = std::find_if(steps.begin(), steps.end(), matches);
  require(found != steps.end(), "the executable graph has no such node");
  return *found;
}

step& step_of(CUgraphExec handle, CUgraphNode source, CUgraphNodeType type) {
  step& found = step_of(handle, source);
  require(found.content->type == type, "the node is of another type");
  return found;
}

step& switchable_step(CUgraphExec handle, CUgraphNode source) {
  step& found = step_of(handle, source);
  require(found.content->type <= CU_GRAPH_NODE_TYPE_MEMSET, "only kernels, copies and fills can be disabled");
  return found;
}

bool is_linear(const CUDA_MEMCPY3D& shape) { return shape.Height == 1 && shape.Depth == 1; }

// The limits that NVIDIA documents for a change of parameters.
bool can_replace(const work& before, const work& after) {
  switch (before.type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
      return static_cast<const kernel_work&>(before).target->owner ==
             static_cast<const kernel_work&>(after).target->owner;
    case CU_GRAPH_NODE_TYPE_MEMCPY: {
      const auto& old_copy = static_cast<const copy_work&>(before);
      const auto& new_copy = static_cast<const copy_work&>(after);
      return old_copy.user == new_copy.user && is_linear(old_copy.shape) && is_linear(new_copy.shape);
    }
    case CU_GRAPH_NODE_TYPE_MEMSET: {
      const auto& old_fill = static_cast<const fill_work&>(before);
      const auto& new_fill = static_cast<const fill_work&>(after);
      const CUDA_MEMSET_NODE_PARAMS &was = old_fill.shape, &is = new_fill.shape;
      return old_fill.user == new_fill.user && was.height == is.height &&
             (is.height == 1 ||
              (was.width == is.width && was.pitch == is.pitch && was.elementSize == is.elementSize));
    }
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
    case CU_GRAPH_NODE_TYPE_MEM_FREE: not_emulated("updating an executable graph that has memory nodes");
    default: return true;
  }
}

void replace(step& changed, shared_work content) {
  require(can_replace(*changed.content, *content), "the parameters cannot change in this way");
  changed.content = std::move(content);
}

// NVIDIA's drivers are reported to keep a node's old attributes through an update.
shared_work with_attributes_of(const work& before, const shared_work& after) {
  if (before.type != CU_GRAPH_NODE_TYPE_KERNEL) return after;
  const auto result = std::make_shared<kernel_work>(static_cast<const kernel_work&>(*after));
  result->attributes = static_cast<const kernel_work&>(before).attributes;
  return result;
}

// Gives the steps from `start` on the parameters of `source`, or changes nothing and says why.
CUgraphExecUpdateResultInfo update(snapshot& contents, const child_span& start, const graph& source) {
  snapshot fresh;
  flatten(source, fresh);
  // The first entries hold the numbers of nodes, so no comparison runs past either end.
  for (std::size_t at = 0; at < fresh.shape.size(); ++at) {
    const node_shape &before = contents.shape[start.first_shape + at], &after = fresh.shape[at];
    if (before.edges != after.edges) return {CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, after.source};
    if (before.type != after.type) return {CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED, after.source};
    if (after.type == CU_GRAPH_NODE_TYPE_CONDITIONAL) not_emulated("updating a conditional node");
  }
  step* const steps = contents.steps.data() + start.first_step;
  for (std::size_t at = 0; at < fresh.steps.size(); ++at) {
    if (!can_replace(*steps[at].content, *fresh.steps[at].content))
      return {CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED, fresh.steps[at].source};
  }
  for (std::size_t at = 0; at < fresh.steps.size(); ++at)
    steps[at].content = with_attributes_of(*steps[at].content, fresh.steps[at].content);
  if (start.source == nullptr) contents.user_objects.clear();
  contents.user_objects.insert(contents.user_objects.end(), fresh.user_objects.begin(),
                               fresh.user_objects.end());
  return {CU_GRAPH_EXEC_UPDATE_SUCCESS};
}

void set_event(CUgraphExec handle, CUgraphNode source, CUgraphNodeType type, CUevent changed) {
  replace(step_of(handle, source, type),
          std::make_shared<event_work>(type, find<event>(changed, CUDA_ERROR_INVALID_VALUE)->handle()));
}

}  // namespace

namespace api {

void graph_exec_update(CUgraphExec handle, CUgraph source, CUgraphExecUpdateResultInfo* outcome) {
  given(outcome) = {CU_GRAPH_EXEC_UPDATE_ERROR};
  *outcome = update(contents_to_change(handle), {}, *find_graph(source));
  require(outcome->result == CU_GRAPH_EXEC_UPDATE_SUCCESS, "the graphs differ too much",
          CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
}

void graph_exec_update_v1(CUgraphExec handle, CUgraph source, CUgraphNode* error_node,
                          CUgraphExecUpdateResult* result) {
  given(result) = CU_GRAPH_EXEC_UPDATE_ERROR;
  const CUgraphExecUpdateResultInfo outcome = update(contents_to_change(handle), {}, *find_graph(source));
  set_if_given(error_node, outcome.errorNode);
  *result = outcome.result;
  require(*result == CU_GRAPH_EXEC_UPDATE_SUCCESS, "the graphs differ too much",
          CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
}

void graph_exec_child_graph_node_set_params(CUgraphExec handle, CUgraphNode source, CUgraph child) {
  snapshot& contents = contents_to_change(handle);
  const auto found = std::find_if(contents.children.begin(), contents.children.end(),
                                  [&](const child_span& one) { return one.source == source; });
  require(found != contents.children.end() && find_node(source), "the executable graph has no such node");
  require(update(contents, *found, *find_graph(child)).result == CU_GRAPH_EXEC_UPDATE_SUCCESS,
          "the graphs differ too much");
}

void graph_exec_node_set_params(CUgraphExec handle, CUgraphNode source, CUgraphNodeParams* parameters) {
  const CUgraphNodeType type = given(parameters).type;
  if (type == CU_GRAPH_NODE_TYPE_GRAPH)
    return graph_exec_child_graph_node_set_params(handle, source, parameters->graph.graph);
  require(type <= CU_GRAPH_NODE_TYPE_EVENT_RECORD || type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
          "this type of node cannot be changed", CUDA_ERROR_NOT_SUPPORTED);
  step& changed = step_of(handle, source, type);
  const auto* kernel =
      type == CU_GRAPH_NODE_TYPE_KERNEL ? static_cast<const kernel_work*>(changed.content.get()) : nullptr;
  replace(changed, make_node(*parameters, nullptr, kernel));
}

void graph_exec_kernel_node_set_params(CUgraphExec handle, CUgraphNode source,
                                       const CUDA_KERNEL_NODE_PARAMS* parameters) {
  step& changed = step_of(handle, source, CU_GRAPH_NODE_TYPE_KERNEL);
  replace(changed,
          make_kernel_node(given(parameters), static_cast<const kernel_work*>(changed.content.get())));
}

void graph_exec_memcpy_node_set_params(CUgraphExec handle, CUgraphNode source, const CUDA_MEMCPY3D* shape,
                                       CUcontext user) {
  replace(step_of(handle, source, CU_GRAPH_NODE_TYPE_MEMCPY), make_copy(given(shape), find_context(user)));
}

void graph_exec_memset_node_set_params(CUgraphExec handle, CUgraphNode source,
                                       const CUDA_MEMSET_NODE_PARAMS* shape, CUcontext user) {
  replace(step_of(handle, source, CU_GRAPH_NODE_TYPE_MEMSET), make_fill(given(shape), find_context(user)));
}

void graph_exec_host_node_set_params(CUgraphExec handle, CUgraphNode source,
                                     const CUDA_HOST_NODE_PARAMS* call) {
  const CUDA_HOST_NODE_PARAMS& callback = given(call);
  replace(step_of(handle, source, CU_GRAPH_NODE_TYPE_HOST), make_host_call(callback.fn, callback.userData));
}

void graph_exec_batch_mem_op_node_set_params(CUgraphExec handle, CUgraphNode source,
                                             const CUDA_BATCH_MEM_OP_NODE_PARAMS* parameters) {
  const CUDA_BATCH_MEM_OP_NODE_PARAMS& batch = given(parameters);
  replace(step_of(handle, source, CU_GRAPH_NODE_TYPE_BATCH_MEM_OP),
          make_batch(find_context(batch.ctx), batch.paramArray, batch.count, batch.flags));
}

void graph_exec_event_record_node_set_event(CUgraphExec handle, CUgraphNode source, CUevent event) {
  set_event(handle, source, CU_GRAPH_NODE_TYPE_EVENT_RECORD, event);
}

void graph_exec_event_wait_node_set_event(CUgraphExec handle, CUgraphNode source, CUevent event) {
  set_event(handle, source, CU_GRAPH_NODE_TYPE_WAIT_EVENT, event);
}

void graph_node_set_enabled(CUgraphExec handle, CUgraphNode source, unsigned enabled) {
  switchable_step(handle, source).enabled = enabled != 0;
}

void graph_node_get_enabled(CUgraphExec handle, CUgraphNode source, unsigned* enabled) {
  given(enabled) = switchable_step(handle, source).enabled ? 1 : 0;
}

}  // namespace api
}  // namespace medusa::emulator
