// Every way to copy device memory that is not a peer copy.
#pragma once

#include <cuda.h>

#include <functional>
#include <map>
#include <string>

namespace medusa::testing {

// Copies `size` bytes, which must be even, in a stream of the current context.
using copy_function = std::function<CUresult(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream)>;

template <typename Copy>
Copy two_rows(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  return {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
          .srcDevice = from,
          .srcPitch = size / 2,
          .dstMemoryType = CU_MEMORYTYPE_DEVICE,
          .dstDevice = to,
          .dstPitch = size / 2,
          .WidthInBytes = size / 2,
          .Height = 2};
}

inline CUresult launch_and_destroy(CUresult status, CUgraph graph, CUstream stream) {
  CUgraphExec exec = nullptr;
  if (status == CUDA_SUCCESS) status = cuGraphInstantiateWithFlags(&exec, graph, 0);
  if (status == CUDA_SUCCESS) status = cuGraphLaunch(exec, stream);
  if (exec != nullptr) cuGraphExecDestroy(exec);
  if (graph != nullptr) cuGraphDestroy(graph);
  return status;
}

inline std::map<std::string, copy_function> ways_to_copy() {
  using std::size_t;
  const auto box = [](CUdeviceptr to, CUdeviceptr from, size_t size) {
    auto copy = two_rows<CUDA_MEMCPY3D>(to, from, size);
    copy.srcHeight = copy.dstHeight = 2;
    copy.Depth = 1;
    return copy;
  };
  std::map<std::string, copy_function> ways;
  ways["linear"] = cuMemcpyAsync;
  ways["2D"] = [](CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    const auto copy = two_rows<CUDA_MEMCPY2D>(to, from, size);
    return cuMemcpy2DAsync(&copy, stream);
  };
  ways["3D"] = [=](CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    const CUDA_MEMCPY3D copy = box(to, from, size);
    return cuMemcpy3DAsync(&copy, stream);
  };
  ways["captured"] = [](CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    CUgraph graph = nullptr;
    cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    const CUresult status = cuMemcpyAsync(to, from, size, stream);
    cuStreamEndCapture(stream, &graph);
    return launch_and_destroy(status, graph, stream);
  };
  ways["node"] = [=](CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    const CUDA_MEMCPY3D copy = box(to, from, size);
    CUcontext context = nullptr;
    CUgraph graph = nullptr;
    CUgraphNode node = nullptr;
    cuCtxGetCurrent(&context);
    cuGraphCreate(&graph, 0);
    return launch_and_destroy(cuGraphAddMemcpyNode(&node, graph, nullptr, 0, &copy, context), graph, stream);
  };
  ways["batch"] = [](CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    CUdeviceptr targets[] = {to, to + size / 2};
    CUdeviceptr sources[] = {from, from + size / 2};
    size_t sizes[] = {size / 2, size / 2};
    CUmemcpyAttributes attributes{CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    size_t first_copy = 0;
    return cuMemcpyBatchAsync(targets, sources, sizes, 2, &attributes, &first_copy, 1, stream);
  };
  ways["3D batch"] = [](CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    CUDA_MEMCPY3D_BATCH_OP copy{{CU_MEMCPY_OPERAND_TYPE_POINTER, {.ptr = {from}}},
                                {CU_MEMCPY_OPERAND_TYPE_POINTER, {.ptr = {to}}},
                                {size / 2, 2, 1},
                                CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    return cuMemcpy3DBatchAsync(1, &copy, 0, stream);
  };
  return ways;
}

}  // namespace medusa::testing
