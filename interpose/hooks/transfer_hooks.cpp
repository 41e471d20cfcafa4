#include "interpose/hooks/transfer_hooks.hpp"

#include "runtime/memory/gpu_crossing.hpp"

namespace medusa {
namespace {

bool is_within_buffers(process_state& state, const transfer& work) {
  if (work.is_empty()) return true;
  state.stream_frees.collect_at(work.to.base);
  state.stream_frees.collect_at(work.from.base);
  const extent_table& extents = state.memory.extents();
  return extents.admits(work.reach(work.to)) && extents.admits(work.reach(work.from));
}

// Nothing unless the node is a copy or a fill.
std::optional<CUcontext> context_of(const CUgraphNodeParams& node) {
  if (node.type == CU_GRAPH_NODE_TYPE_MEMCPY) return node.memcpy.copyCtx;
  if (node.type == CU_GRAPH_NODE_TYPE_MEMSET) return node.memset.ctx;
  return std::nullopt;
}

CUcontext or_current(CUcontext context) { return context != nullptr ? context : current_context(); }

}  // namespace

bool admit(const transfer& work) {
  process_state& state = process();
  if (!is_within_buffers(state, work)) return false;
  const gpu_crossing crossing(state.memory, state.devices, work);
  crossing.allow_imports();
  crossing.allow_access();
  return true;
}

std::optional<CUresult> intervene(const call_site& site, const transfer& work, CUstream stream) {
  process_state& state = process();
  if (!is_within_buffers(state, work)) return CUDA_ERROR_INVALID_VALUE;
  const gpu_crossing crossing(state.memory, state.devices, work);
  crossing.allow_imports();
  if (!crossing.is_needed()) return std::nullopt;
  // Medusa's own call without a stream would use the legacy stream, and a peer copy cannot be captured.
  if (stream == nullptr && site.has_thread_stream) stream = CU_STREAM_PER_THREAD;
  if (crossing.has_contexts() && (stream == nullptr || !stream_capture_of(stream)))
    return crossing.copy_as_peers(stream);
  crossing.allow_access();
  return std::nullopt;
}

CUresult report(const call_site& site, const transfer& work, CUstream stream, CUresult status) {
  if (status != CUDA_SUCCESS) return status;
  session& medusa = the_session();
  if (stream != nullptr && !work.is_empty() && medusa.is_tracking() && process().captures.is_any_open())
    process().node_contexts.note_captured(stream);
  medusa.note_transferred(site, work, stream);
  return status;
}

CUresult make_peer_copy(const call_site& site, const transfer& work, CUstream stream,
                        const driver_call& call) {
  process_state& state = process();
  if (!is_within_buffers(state, work)) return CUDA_ERROR_INVALID_VALUE;
  gpu_crossing(state.memory, state.devices, work).allow_imports();
  return report(site, work, stream, call());
}

CUresult note_added(CUresult status, CUgraph graph, const CUgraphNode* node, CUcontext context) {
  if (status == CUDA_SUCCESS && the_session().is_tracking())
    process().node_contexts.note_added(graph, *node, or_current(context));
  return status;
}

CUresult note_added(CUresult status, CUgraph graph, const CUgraphNode* node, const CUgraphNodeParams* added) {
  const std::optional<CUcontext> context = status == CUDA_SUCCESS ? context_of(*added) : std::nullopt;
  return context ? note_added(status, graph, node, *context) : status;
}

CUresult on_edit_node(const original<PFN_cuGraphNodeSetParams_v12020>& real, CUgraphNode node,
                      CUgraphNodeParams* parameters) {
  if (!admit_node(parameters)) return CUDA_ERROR_INVALID_VALUE;
  const CUresult status = on_edit_graph(real, node, parameters);
  if (const auto context = status == CUDA_SUCCESS ? context_of(*parameters) : std::nullopt)
    process().node_contexts.note_changed(node, or_current(*context));
  return status;
}

}  // namespace medusa
