// Calls that instantiate, change and destroy graphs and executable graphs.
#pragma once

#include "interpose/hooks/side_effect_hooks.hpp"

// cudaTypedefs.h hides these older versions, which runtimes still ask for.
using PFN_cuGraphInstantiate_v10000 = CUresult (*)(CUgraphExec*, CUgraph, CUgraphNode*, char*, size_t);
using PFN_cuGraphInstantiate_v11000 = PFN_cuGraphInstantiate_v10000;

namespace medusa {

CUresult on_instantiate(const original<PFN_cuGraphInstantiate_v11000>& real, CUgraphExec* exec, CUgraph graph,
                        CUgraphNode* failed_node, char* log, std::size_t log_size);
CUresult on_instantiate(const original<PFN_cuGraphInstantiateWithFlags_v11040>& real, CUgraphExec* exec,
                        CUgraph graph, unsigned long long flags);
CUresult on_instantiate(const original<PFN_cuGraphInstantiateWithParams_v12000>& real, CUgraphExec* exec,
                        CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS* parameters);
CUresult on_destroy_exec(const original<PFN_cuGraphExecDestroy_v10000>& real, CUgraphExec exec);
CUresult on_destroy_graph(const original<PFN_cuGraphDestroy_v10000>& real, CUgraph graph);
CUresult on_destroy_node(const original<PFN_cuGraphDestroyNode_v10000>& real, CUgraphNode node);
CUresult on_clone_graph(const original<PFN_cuGraphClone_v10000>& real, CUgraph* clone, CUgraph graph);
CUresult on_child_graph(const original<PFN_cuGraphChildGraphNodeGetGraph_v10000>& real, CUgraphNode node,
                        CUgraph* child);
CUresult on_retain_user_object(const original<PFN_cuGraphRetainUserObject_v11030>& real, CUgraph graph,
                               CUuserObject object, unsigned count, unsigned flags);

template <typename Function, typename... Rest>
CUresult on_exec_node(const original<Function>& real, CUgraphExec exec, CUgraphNode node, Rest... rest) {
  const auto call = [&](CUgraphNode known) { return real.call(exec, known, rest...); };
  return the_session().with_exec_node(exec, node, std::cref(call));  // a reference needs no allocation
}

template <typename Function, typename... Rest>
CUresult on_update_exec_node(const original<Function>& real, CUgraphExec exec, Rest... rest) {
  const CUresult status = on_exec_node(real, exec, rest...);
  if (status == CUDA_SUCCESS) the_session().note_exec_updated(real, exec);
  return status;
}

template <typename Function, typename... Rest>
CUresult on_update_exec(const original<Function>& real, CUgraphExec exec, Rest... rest) {
  const CUresult status = real.call(exec, rest...);
  if (status == CUDA_SUCCESS) the_session().note_exec_updated(real, exec);
  return status;
}

template <typename Function, typename... Arguments>
CUresult on_edit_graph(const original<Function>& real, Arguments... arguments) {
  the_session().note_graph_editing();
  return real.call(arguments...);
}

}  // namespace medusa
