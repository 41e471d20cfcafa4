// What a handler knows of the call that it handles.
#pragma once

#include <cudaTypedefs.h>
#include <nccl.h>

#include <functional>

// cudaTypedefs.h hides these older versions, which runtimes still ask for.
using PFN_cuCtxDestroy_v2000 = CUresult (*)(CUcontext);
using PFN_cuDevicePrimaryCtxRelease_v7000 = CUresult (*)(CUdevice);
using PFN_cuDevicePrimaryCtxReset_v7000 = CUresult (*)(CUdevice);
using PFN_cuStreamDestroy_v2000 = CUresult (*)(CUstream);
using PFN_cuStreamBeginCapture_v10000 = CUresult (*)(CUstream);
using PFN_cuStreamBeginCapture_v10000_ptsz = CUresult (*)(CUstream);
using PFN_cuIpcOpenMemHandle_v4010 = CUresult (*)(CUdeviceptr*, CUipcMemHandle, unsigned);

namespace medusa {

struct call_site {
  const char* name = nullptr;
  const void* caller = nullptr;
  bool has_thread_stream = false;  // a _ptsz or _ptds variant

  // The stream that the call means, which is never null.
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
