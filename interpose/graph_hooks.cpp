#include "interpose/graph_hooks.hpp"

#include "interpose/hook_state.hpp"

namespace medusa {
namespace {

// Null while recording.
handed_graphs* handed() {
  unstaged_start* start = session::using_cuda().unstaged();
  return start != nullptr ? &start->handed() : nullptr;
}

// `as_prepared` fills in the call's other results, if the driver did not.
CUresult instantiate(const instantiation& call, const driver_call& real,
                     const std::function<void()>& as_prepared) {
  session& medusa = session::using_cuda();
  if (call.exec == nullptr || call.graph == nullptr) return real();
  if (graph_recorder* recording = medusa.recording_graphs()) {
    const stopwatch clock;
    const CUresult status = real();
    if (status == CUDA_SUCCESS) recording->record(call.graph, call.flags, clock.microseconds());
    if (stage_recorder* stage = medusa.recording_stage(); stage != nullptr && status == CUDA_SUCCESS)
      stage->note_instantiated(call.graph);
    return status;
  }
  bool is_prepared = true;
  const CUresult status = medusa.unstaged()->instantiate(call, [&] {
    is_prepared = false;
    const CUresult own = with_room(real);
    // One that went with its context may have had this handle.
    if (own == CUDA_SUCCESS) handed()->forget(*call.exec);
    return own;
  });
  if (is_prepared) as_prepared();
  return status;
}

}  // namespace

CUresult on_instantiate(const original<PFN_cuGraphInstantiate_v11000>& real, CUgraphExec* exec, CUgraph graph,
                        CUgraphNode* failed_node, char* log, std::size_t log_size) {
  return instantiate(
      {exec, graph}, [&] { return real.call(exec, graph, failed_node, log, log_size); },
      [&] {
        if (failed_node != nullptr) *failed_node = nullptr;
        if (log != nullptr && log_size != 0) *log = 0;
      });
}

CUresult on_instantiate(const original<PFN_cuGraphInstantiateWithFlags_v11040>& real, CUgraphExec* exec,
                        CUgraph graph, unsigned long long flags) {
  return instantiate({exec, graph, flags}, [&] { return real.call(exec, graph, flags); }, [] {});
}

CUresult on_instantiate(const original<PFN_cuGraphInstantiateWithParams_v12000>& real, CUgraphExec* exec,
                        CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS* parameters) {
  if (parameters == nullptr) return real.call(exec, graph, parameters);
  return instantiate(
      {exec, graph, parameters->flags, real.stream(parameters->hUploadStream)},
      [&] { return real.call(exec, graph, parameters); },
      [&] {
        parameters->hErrNode_out = nullptr;
        parameters->result_out = CUDA_GRAPH_INSTANTIATE_SUCCESS;
      });
}

CUresult with_exec_node(CUgraphExec exec, CUgraphNode node,
                        const std::function<CUresult(CUgraphNode)>& call) {
  handed_graphs* graphs = handed();
  return graphs != nullptr ? graphs->with_node(exec, node, call) : call(node);
}

void note_graph_edited() {
  if (stage_recorder* stage = session::using_cuda().recording_stage()) stage->note_graph_edited();
}

CUresult note_exec_updated(const call_site& site, CUresult status) {
  if (stage_recorder* stage = stage_of(site); stage != nullptr && status == CUDA_SUCCESS) {
    stage->must_run(fmt::format(
        "it updates an executable graph with {}, and a restore would give the graph as it was put",
        site.name));
  }
  return status;
}

CUresult on_destroy_exec(const original<PFN_cuGraphExecDestroy_v10000>& real, CUgraphExec exec) {
  handed_graphs* graphs = handed();
  const auto destroy = [&] { return real.call(exec); };
  return graphs != nullptr ? graphs->destroying(exec, destroy) : destroy();
}

// These two forget first, since another thread may get the handle as soon as the driver is done with it.
CUresult on_destroy_graph(const original<PFN_cuGraphDestroy_v10000>& real, CUgraph graph) {
  if (stage_recorder* stage = session::using_cuda().recording_stage()) stage->note_graph_destroyed(graph);
  if (handed_graphs* graphs = handed()) graphs->forget(graph);
  return real.call(graph);
}

CUresult on_destroy_node(const original<PFN_cuGraphDestroyNode_v10000>& real, CUgraphNode node) {
  note_graph_edited();
  if (handed_graphs* graphs = handed()) graphs->forget(node);
  return real.call(node);
}

CUresult on_clone_graph(const original<PFN_cuGraphClone_v10000>& real, CUgraph* clone, CUgraph graph) {
  const CUresult status = real.call(clone, graph);
  if (handed_graphs* graphs = handed(); graphs != nullptr && status == CUDA_SUCCESS)
    graphs->note_clone(*clone);
  return status;
}

// A child node's graph is a clone, and can be instantiated by itself.
CUresult on_child_graph(const original<PFN_cuGraphChildGraphNodeGetGraph_v10000>& real, CUgraphNode node,
                        CUgraph* child) {
  const CUresult status = real.call(node, child);
  note_graph_edited();  // nodes may be added to the child, which its parent's count does not show
  if (handed_graphs* graphs = handed(); graphs != nullptr && status == CUDA_SUCCESS)
    graphs->note_clone(*child);
  return status;
}

CUresult on_retain_user_object(const original<PFN_cuGraphRetainUserObject_v11030>& real, CUgraph graph,
                               CUuserObject object, unsigned count, unsigned flags) {
  const CUresult status = real.call(graph, object, count, flags);
  if (handed_graphs* graphs = handed(); graphs != nullptr && status == CUDA_SUCCESS)
    graphs->note_user_object(graph);
  return status;
}

}  // namespace medusa
