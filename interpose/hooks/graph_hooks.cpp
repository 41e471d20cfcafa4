#include "interpose/hooks/graph_hooks.hpp"

#include "interpose/hooks/hook_state.hpp"

namespace medusa {
namespace {

// `as_prepared` fills in the call's other results if the program gets a prepared graph.
CUresult instantiate(const instantiation& wanted, const driver_call& real,
                     const std::function<void()>& as_prepared) {
  if (wanted.exec == nullptr || wanted.graph == nullptr) return real();
  bool is_prepared = true;
  const CUresult status = the_session().instantiate(wanted, [&] {
    is_prepared = false;
    return real();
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

CUresult on_destroy_exec(const original<PFN_cuGraphExecDestroy_v10000>& real, CUgraphExec exec) {
  return the_session().destroy_exec(exec, [&] { return real.call(exec); });
}

// These two report first, because another thread may get the same handle as soon as the driver has freed it.
CUresult on_destroy_graph(const original<PFN_cuGraphDestroy_v10000>& real, CUgraph graph) {
  the_session().note_graph_destroying(graph);
  process().node_contexts.forget(graph);
  return real.call(graph);
}

CUresult on_destroy_node(const original<PFN_cuGraphDestroyNode_v10000>& real, CUgraphNode node) {
  the_session().note_node_destroying(node);
  process().node_contexts.forget(node);
  return real.call(node);
}

CUresult on_clone_graph(const original<PFN_cuGraphClone_v10000>& real, CUgraph* clone, CUgraph graph) {
  const CUresult status = real.call(clone, graph);
  if (status != CUDA_SUCCESS) return status;
  the_session().note_graph_cloned(*clone);
  process().node_contexts.note_cloned(*clone, graph);
  return status;
}

// A child node's graph is a clone, and can be instantiated by itself. The program may also add nodes to it,
// which the parent's number of nodes would not show.
CUresult on_child_graph(const original<PFN_cuGraphChildGraphNodeGetGraph_v10000>& real, CUgraphNode node,
                        CUgraph* child) {
  the_session().note_graph_editing();
  const CUresult status = real.call(node, child);
  if (status == CUDA_SUCCESS) the_session().note_graph_cloned(*child);
  return status;
}

CUresult on_retain_user_object(const original<PFN_cuGraphRetainUserObject_v11030>& real, CUgraph graph,
                               CUuserObject object, unsigned count, unsigned flags) {
  const CUresult status = real.call(graph, object, count, flags);
  if (status == CUDA_SUCCESS) the_session().note_user_object_retained(graph);
  return status;
}

}  // namespace medusa
