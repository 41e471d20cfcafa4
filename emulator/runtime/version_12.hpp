// Where CUDA 12's interface differs from the headers that Medusa is built with.
#pragma once

#include <cuda_runtime_api.h>

namespace medusa::emulator::runtime::version_12 {

struct device_properties {
  char name[256];
  cudaUUID_t uuid;
  char luid[8];
  unsigned luidDeviceNodeMask;
  size_t totalGlobalMem;
#define FIELD(type, name, attribute) type name;
#define TRIPLE(name, attribute) int name[3];
#define DROPPED(name, attribute) int name;
#define ZEROS(name, count) int name[count];
#include "emulator/runtime/properties.def"
#undef FIELD
#undef TRIPLE
#undef DROPPED
#undef ZEROS
  int reserved[63];
};
static_assert(sizeof(device_properties) == 1032);

cudaError_t cudaGetDeviceProperties_v2(device_properties*, int);
cudaError_t cudaGetDriverEntryPoint(const char*, void**, unsigned long long,
                                    cudaDriverEntryPointQueryResult*);
decltype(::cudaEventElapsedTime) cudaEventElapsedTime_v2;

// Edge data came with a suffix, which CUDA 13 dropped along with the older forms.
decltype(::cudaStreamGetCaptureInfo) cudaStreamGetCaptureInfo_v3;
decltype(::cudaStreamUpdateCaptureDependencies) cudaStreamUpdateCaptureDependencies_v2;
decltype(::cudaGraphGetEdges) cudaGraphGetEdges_v2;
decltype(::cudaGraphNodeGetDependencies) cudaGraphNodeGetDependencies_v2, cudaGraphNodeGetDependentNodes_v2;
decltype(::cudaGraphAddDependencies) cudaGraphAddDependencies_v2, cudaGraphRemoveDependencies_v2;
decltype(::cudaGraphAddNode) cudaGraphAddNode_v2;
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long*);
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t, cudaStreamCaptureStatus*, unsigned long long*,
                                        cudaGraph_t*, const cudaGraphNode_t**, size_t*);
cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t, cudaGraphNode_t*, size_t, unsigned);
cudaError_t cudaGraphGetEdges(cudaGraph_t, cudaGraphNode_t*, cudaGraphNode_t*, size_t*);
cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t, cudaGraphNode_t*, size_t*);
cudaError_t cudaGraphNodeGetDependentNodes(cudaGraphNode_t, cudaGraphNode_t*, size_t*);
cudaError_t cudaGraphAddDependencies(cudaGraph_t, const cudaGraphNode_t*, const cudaGraphNode_t*, size_t);
cudaError_t cudaGraphRemoveDependencies(cudaGraph_t, const cudaGraphNode_t*, const cudaGraphNode_t*, size_t);
cudaError_t cudaGraphAddNode(cudaGraphNode_t*, cudaGraph_t, const cudaGraphNode_t*, size_t,
                             cudaGraphNodeParams*);

}  // namespace medusa::emulator::runtime::version_12
