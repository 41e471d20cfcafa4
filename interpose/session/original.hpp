// What a hook's handler knows of the call that it handles: its name, its caller, and the original function.
#pragma once

#include <cudaTypedefs.h>
#include <nccl.h>

#include <functional>

// cudaTypedefs.h hides these older versions, which runtimes still ask for.
using PFN_cuCtxDestroy_v2000 = CUresult (*)(CUcontext);
using PFN_cuCtxPushCurrent_v2000 = CUresult (*)(CUcontext);
using PFN_cuDevicePrimaryCtxRelease_v7000 = CUresult (*)(CUdevice);
using PFN_cuDevicePrimaryCtxReset_v7000 = CUresult (*)(CUdevice);
using PFN_cuEventDestroy_v2000 = CUresult (*)(CUevent);
using PFN_cuStreamDestroy_v2000 = CUresult (*)(CUstream);
using PFN_cuStreamBeginCapture_v10000 = CUresult (*)(CUstream);
using PFN_cuStreamBeginCapture_v10000_ptsz = CUresult (*)(CUstream);
using PFN_cuIpcOpenMemHandle_v4010 = CUresult (*)(CUdeviceptr*, CUipcMemHandle, unsigned);

// Drivers offer these whichever toolkit Medusa is built with.
#if CUDA_VERSION < 13010
using PFN_cuMulticastBindMem_v13010 = CUresult (*)(CUmemGenericAllocationHandle, CUdevice, size_t,
                                                   CUmemGenericAllocationHandle, size_t, size_t,
                                                   unsigned long long);
using PFN_cuMulticastBindAddr_v13010 = CUresult (*)(CUmemGenericAllocationHandle, CUdevice, size_t,
                                                    CUdeviceptr, size_t, unsigned long long);
#endif
#if CUDA_VERSION < 13020
using PFN_cuMemcpyWithAttributesAsync_v13020 = CUresult (*)(CUdeviceptr, CUdeviceptr, size_t,
                                                            CUmemcpyAttributes*, CUstream);
using PFN_cuMemcpyWithAttributesAsync_v13020_ptsz = PFN_cuMemcpyWithAttributesAsync_v13020;
using PFN_cuMemcpy3DWithAttributesAsync_v13020 = CUresult (*)(CUDA_MEMCPY3D_BATCH_OP*, unsigned long long,
                                                              CUstream);
using PFN_cuMemcpy3DWithAttributesAsync_v13020_ptsz = PFN_cuMemcpy3DWithAttributesAsync_v13020;
#endif

namespace medusa {

struct call_site {
  const char* name = nullptr;
  const void* caller = nullptr;
  bool has_thread_stream = false;  // a _ptsz or _ptds variant

  // Turns a null stream into the default stream that it means for this call. The result is never null.
  [[nodiscard]] CUstream stream(CUstream given) const {
    return given != nullptr ? given : has_thread_stream ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  }
};

template <typename Function>
struct original : call_site {
  Function call = nullptr;
};

// The real call, with its arguments bound.
using driver_call = std::function<CUresult()>;
using nccl_call = std::function<ncclResult_t()>;

}  // namespace medusa
