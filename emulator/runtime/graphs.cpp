// The graph calls whose parameters differ from the driver's: by a host address for a kernel, by the
// description of a copy, or by a context.

#include "emulator/runtime/device.hpp"
#include "emulator/runtime/driver.hpp"
#include "emulator/runtime/registry.hpp"
#include "emulator/runtime/transfer.hpp"

namespace medusa::emulator::runtime {
namespace {

template <class Driver = CUDA_KERNEL_NODE_PARAMS, class Runtime>
Driver kernel_node(const Runtime& from) {
  return {.gridDimX = from.gridDim.x,
          .gridDimY = from.gridDim.y,
          .gridDimZ = from.gridDim.z,
          .blockDimX = from.blockDim.x,
          .blockDimY = from.blockDim.y,
          .blockDimZ = from.blockDim.z,
          .sharedMemBytes = from.sharedMemBytes,
          .kernelParams = from.kernelParams,
          .extra = from.extra,
          .kern = kernel_of(from.func),
          .ctx = current_context()};
}

CUgraphNodeParams any_node(const cudaGraphNodeParams& from) {
  auto node = same_as<CUgraphNodeParams>(from);
  switch (from.type) {
    case cudaGraphNodeTypeKernel: node.kernel = kernel_node<CUDA_KERNEL_NODE_PARAMS_v3>(from.kernel); break;
    case cudaGraphNodeTypeMemcpy:
      node.memcpy = {from.memcpy.flags, 0, current_context(), to_driver(from.memcpy.copyParams)};
      break;
    case cudaGraphNodeTypeMemset: node.memset.ctx = current_context(); break;
    case cudaGraphNodeTypeConditional: node.conditional.ctx = current_context(); break;
    default: break;
  }
  return node;
}

}  // namespace

namespace api {

using node = cudaGraphNode_t;

void add_node(node* added, cudaGraph_t graph, const node* after, const cudaGraphEdgeData* edges, size_t count,
              cudaGraphNodeParams* parameters) {
  CUgraphNodeParams converted = any_node(given(parameters));
  DRIVER(cuGraphAddNode, 12030)(added, graph, after, edges, count, &converted);
  if (parameters->type == cudaGraphNodeTypeMemAlloc)
    parameters->alloc.dptr = same_as<void*>(converted.alloc.dptr);
  if (parameters->type == cudaGraphNodeTypeConditional)
    parameters->conditional.phGraph_out = converted.conditional.phGraph_out;
}

void add_node(node* added, cudaGraph_t graph, const node* after, size_t count,
              cudaGraphNodeParams* parameters) {
  add_node(added, graph, after, nullptr, count, parameters);
}

void set_node(node changed, cudaGraphNodeParams* parameters) {
  CUgraphNodeParams converted = any_node(given(parameters));
  DRIVER(cuGraphNodeSetParams, 12020)(changed, &converted);
}

void exec_set_node(cudaGraphExec_t exec, node changed, cudaGraphNodeParams* parameters) {
  CUgraphNodeParams converted = any_node(given(parameters));
  DRIVER(cuGraphExecNodeSetParams, 12020)(exec, changed, &converted);
}

void add_kernel(node* added, cudaGraph_t graph, const node* after, size_t count,
                const cudaKernelNodeParams* parameters) {
  const CUDA_KERNEL_NODE_PARAMS converted = kernel_node(given(parameters));
  DRIVER(cuGraphAddKernelNode, 12000)(added, graph, after, count, &converted);
}

// As with NVIDIA's runtime, the kernel of another library, such as cuBLAS, is an invalid function.
void get_kernel_node(node asked, cudaKernelNodeParams* parameters) {
  CUDA_KERNEL_NODE_PARAMS found{};
  DRIVER(cuGraphKernelNodeGetParams, 12000)(asked, &found);
  const void* entry = entry_of(found.kern);
  require(entry != nullptr, cudaErrorInvalidDeviceFunction);
  given(parameters) = {const_cast<void*>(entry),
                       {found.gridDimX, found.gridDimY, found.gridDimZ},
                       {found.blockDimX, found.blockDimY, found.blockDimZ},
                       found.sharedMemBytes,
                       found.kernelParams,
                       found.extra};
}

void set_kernel(node changed, const cudaKernelNodeParams* parameters) {
  const CUDA_KERNEL_NODE_PARAMS converted = kernel_node(given(parameters));
  DRIVER(cuGraphKernelNodeSetParams, 12000)(changed, &converted);
}

void exec_set_kernel(cudaGraphExec_t exec, node changed, const cudaKernelNodeParams* parameters) {
  const CUDA_KERNEL_NODE_PARAMS converted = kernel_node(given(parameters));
  DRIVER(cuGraphExecKernelNodeSetParams, 12000)(exec, changed, &converted);
}

void add_copy(node* added, cudaGraph_t graph, const node* after, size_t count,
              const cudaMemcpy3DParms* copy) {
  const CUDA_MEMCPY3D shape = to_driver(given(copy));
  DRIVER(cuGraphAddMemcpyNode, 10000)(added, graph, after, count, &shape, current_context());
}

void add_copy(node* added, cudaGraph_t graph, const node* after, size_t count, void* to, const void* from,
              size_t size, cudaMemcpyKind kind) {
  const cudaMemcpy3DParms copy = linear_copy(to, from, size, kind);
  add_copy(added, graph, after, count, &copy);
}

void add_copy_to_symbol(node* added, cudaGraph_t graph, const node* after, size_t count, const void* symbol,
                        const void* from, size_t size, size_t offset, cudaMemcpyKind kind) {
  add_copy(added, graph, after, count, symbol_destination(symbol, size, offset, kind), from, size, kind);
}

void add_copy_from_symbol(node* added, cudaGraph_t graph, const node* after, size_t count, void* to,
                          const void* symbol, size_t size, size_t offset, cudaMemcpyKind kind) {
  add_copy(added, graph, after, count, to, symbol_source(symbol, size, offset, kind), size, kind);
}

void get_copy(node asked, cudaMemcpy3DParms* copy) {
  CUDA_MEMCPY3D shape{};
  DRIVER(cuGraphMemcpyNodeGetParams, 10000)(asked, &shape);
  given(copy) = from_driver(shape);
}

void set_copy(node changed, const cudaMemcpy3DParms* copy) {
  const CUDA_MEMCPY3D shape = to_driver(given(copy));
  DRIVER(cuGraphMemcpyNodeSetParams, 10000)(changed, &shape);
}

void set_copy(node changed, void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  const cudaMemcpy3DParms copy = linear_copy(to, from, size, kind);
  set_copy(changed, &copy);
}

void exec_set_copy(cudaGraphExec_t exec, node changed, const cudaMemcpy3DParms* copy) {
  const CUDA_MEMCPY3D shape = to_driver(given(copy));
  DRIVER(cuGraphExecMemcpyNodeSetParams, 10020)(exec, changed, &shape, current_context());
}

void exec_set_copy(cudaGraphExec_t exec, node changed, void* to, const void* from, size_t size,
                   cudaMemcpyKind kind) {
  const cudaMemcpy3DParms copy = linear_copy(to, from, size, kind);
  exec_set_copy(exec, changed, &copy);
}

void add_fill(node* added, cudaGraph_t graph, const node* after, size_t count, const cudaMemsetParams* fill) {
  DRIVER(cuGraphAddMemsetNode, 10000)(added, graph, after, count, fill, current_context());
}

void exec_set_fill(cudaGraphExec_t exec, node changed, const cudaMemsetParams* fill) {
  DRIVER(cuGraphExecMemsetNodeSetParams, 10020)(exec, changed, fill, current_context());
}

void conditional_handle_create(cudaGraphConditionalHandle* handle, cudaGraph_t graph, unsigned default_value,
                               unsigned flags) {
  DRIVER(cuGraphConditionalHandleCreate, 12030)(handle, graph, current_context(), default_value, flags);
}

}  // namespace api
}  // namespace medusa::emulator::runtime
