// Earlier versions of calls, each in terms of the newest.

#include <cudaTypedefs.h>

#include "emulator/driver/context.hpp"

namespace medusa::emulator {
namespace {

template <class... Parameters>
auto without_status(CUresult (*)(Parameters...)) -> void (*)(Parameters...);

template <class Pointer>
using implementation = std::remove_pointer_t<decltype(without_status(Pointer()))>;

CUDA_KERNEL_NODE_PARAMS widened(const CUDA_KERNEL_NODE_PARAMS_v1& old) {
  return {old.func,      old.gridDimX,  old.gridDimY,       old.gridDimZ,     old.blockDimX,
          old.blockDimY, old.blockDimZ, old.sharedMemBytes, old.kernelParams, old.extra};
}

// The calls from before CUDA 3.2 take 32-bit addresses. NVIDIA's driver is reported to refuse them in any
// context but one that was created by a call of that time.
[[noreturn]] void refuse_short_addresses() {
  require(current_context()->is_legacy, "the context is of a later version than the call",
          CUDA_ERROR_INVALID_CONTEXT);
  not_emulated("memory with 32-bit addresses");
}

}  // namespace

namespace api {

using std::size_t;

implementation<PFN_cuCtxCreate_v12050> ctx_create;
implementation<PFN_cuCtxGetDevice_v13000> ctx_get_device;
implementation<PFN_cuCtxSynchronize_v13000> ctx_synchronize;
implementation<PFN_cuStreamGetCtx_v12050> stream_get_ctx;
implementation<PFN_cuStreamBeginCapture_v10010> stream_begin_capture;
implementation<PFN_cuStreamGetCaptureInfo_v12030> stream_get_capture_info;
implementation<PFN_cuStreamUpdateCaptureDependencies_v12030> stream_update_capture_dependencies;
implementation<PFN_cuGraphAddKernelNode_v12000> graph_add_kernel_node;
implementation<PFN_cuGraphKernelNodeGetParams_v12000> graph_kernel_node_get_params;
implementation<PFN_cuGraphKernelNodeSetParams_v12000> graph_kernel_node_set_params;
implementation<PFN_cuGraphExecKernelNodeSetParams_v12000> graph_exec_kernel_node_set_params;
implementation<PFN_cuGraphGetEdges_v12030> graph_get_edges;
implementation<PFN_cuGraphNodeGetDependencies_v12030> graph_node_get_dependencies;
implementation<PFN_cuGraphNodeGetDependentNodes_v12030> graph_node_get_dependent_nodes;
implementation<PFN_cuGraphAddDependencies_v12030> graph_add_dependencies;
implementation<PFN_cuGraphRemoveDependencies_v12030> graph_remove_dependencies;
implementation<PFN_cuGraphAddNode_v12030> graph_add_node;
implementation<PFN_cuGraphInstantiateWithFlags_v11040> graph_instantiate_with_flags;

void ctx_create_v1(CUcontext* handle, unsigned flags, CUdevice device) {
  ctx_create(handle, nullptr, flags, device);
  current_context()->is_legacy = true;
}

void mem_alloc_v1(unsigned* /*address*/, unsigned /*size*/) { refuse_short_addresses(); }
void mem_free_v1(unsigned /*address*/) { refuse_short_addresses(); }

void mem_alloc_pitch_v1(unsigned* /*address*/, unsigned* /*pitch*/, unsigned /*width*/, unsigned /*height*/,
                        unsigned /*element_size*/) {
  refuse_short_addresses();
}

void ctx_create_v2(CUcontext* handle, unsigned flags, CUdevice device) {
  ctx_create(handle, nullptr, flags, device);
}

void ctx_create_v3(CUcontext* handle, CUexecAffinityParam* affinities, int count, unsigned flags,
                   CUdevice device) {
  CUctxCreateParams options{affinities, count, nullptr};
  ctx_create(handle, &options, flags, device);
}

void ctx_get_device_v1(CUdevice* device) { ctx_get_device(device, nullptr); }
void ctx_synchronize_v1() { ctx_synchronize(nullptr); }
void stream_get_ctx_v1(CUstream handle, CUcontext* owner) { stream_get_ctx(handle, owner, nullptr); }
void stream_begin_capture_v1(CUstream handle) { stream_begin_capture(handle, CU_STREAM_CAPTURE_MODE_GLOBAL); }

void stream_get_capture_info_v1(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id) {
  stream_get_capture_info(handle, status, id, nullptr, nullptr, nullptr, nullptr);
}

void stream_get_capture_info_v2(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* target, const CUgraphNode** dependencies, size_t* count) {
  stream_get_capture_info(handle, status, id, target, dependencies, nullptr, count);
}

void stream_update_capture_dependencies_v1(CUstream handle, CUgraphNode* dependencies, size_t count,
                                           unsigned flags) {
  stream_update_capture_dependencies(handle, dependencies, nullptr, count, flags);
}

void graph_add_kernel_node_v1(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS_v1* old) {
  const CUDA_KERNEL_NODE_PARAMS parameters = widened(given(old));
  graph_add_kernel_node(result, target, after, count, &parameters);
}

void graph_kernel_node_get_params_v1(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS_v1* old) {
  CUDA_KERNEL_NODE_PARAMS all{};
  graph_kernel_node_get_params(handle, &all);
  given(old) = {all.func,      all.gridDimX,  all.gridDimY,       all.gridDimZ,     all.blockDimX,
                all.blockDimY, all.blockDimZ, all.sharedMemBytes, all.kernelParams, all.extra};
}

void graph_kernel_node_set_params_v1(CUgraphNode handle, const CUDA_KERNEL_NODE_PARAMS_v1* old) {
  const CUDA_KERNEL_NODE_PARAMS parameters = widened(given(old));
  graph_kernel_node_set_params(handle, &parameters);
}

void graph_exec_kernel_node_set_params_v1(CUgraphExec exec, CUgraphNode handle,
                                          const CUDA_KERNEL_NODE_PARAMS_v1* old) {
  const CUDA_KERNEL_NODE_PARAMS parameters = widened(given(old));
  graph_exec_kernel_node_set_params(exec, handle, &parameters);
}

void graph_get_edges_v1(CUgraph handle, CUgraphNode* from, CUgraphNode* to, size_t* count) {
  graph_get_edges(handle, from, to, nullptr, count);
}

void graph_node_get_dependencies_v1(CUgraphNode handle, CUgraphNode* nodes, size_t* count) {
  graph_node_get_dependencies(handle, nodes, nullptr, count);
}

void graph_node_get_dependent_nodes_v1(CUgraphNode handle, CUgraphNode* nodes, size_t* count) {
  graph_node_get_dependent_nodes(handle, nodes, nullptr, count);
}

void graph_add_dependencies_v1(CUgraph handle, const CUgraphNode* from, const CUgraphNode* to, size_t count) {
  graph_add_dependencies(handle, from, to, nullptr, count);
}

void graph_remove_dependencies_v1(CUgraph handle, const CUgraphNode* from, const CUgraphNode* to,
                                  size_t count) {
  graph_remove_dependencies(handle, from, to, nullptr, count);
}

void graph_add_node_v1(CUgraphNode* result, CUgraph target, const CUgraphNode* after, size_t count,
                       CUgraphNodeParams* parameters) {
  graph_add_node(result, target, after, nullptr, count, parameters);
}

void graph_instantiate(CUgraphExec* handle, CUgraph source, CUgraphNode* failed_node, char* log,
                       size_t log_size) {
  set_if_given(failed_node, nullptr);
  if (log_size != 0) set_if_given(log, '\0');
  graph_instantiate_with_flags(handle, source, 0);
}

}  // namespace api
}  // namespace medusa::emulator
