// Calls that create, configure and destroy contexts and stream captures.
#pragma once

#include "interpose/session/original.hpp"

namespace medusa {

CUresult on_make_current(const original<PFN_cuCtxSetCurrent_v4000>& real, CUcontext context);
CUresult on_set_limit(const original<PFN_cuCtxSetLimit_v3010>& real, CUlimit limit, std::size_t value);
CUresult on_destroy_context(const original<PFN_cuCtxDestroy_v4000>& real, CUcontext context);
CUresult on_release_primary(const original<PFN_cuDevicePrimaryCtxRelease_v11000>& real, CUdevice ordinal);
CUresult on_reset_primary(const original<PFN_cuDevicePrimaryCtxReset_v11000>& real, CUdevice ordinal);
CUresult on_destroy_stream(const original<PFN_cuStreamDestroy_v4000>& real, CUstream stream);
CUresult on_end_capture(const original<PFN_cuStreamEndCapture_v10000>& real, CUstream stream, CUgraph* graph);

CUresult begin_stream_capture(CUstream stream, const driver_call& begin);

template <typename Function, typename... Rest>
CUresult on_begin_capture(const original<Function>& real, CUstream stream, Rest... rest) {
  return begin_stream_capture(real.stream(stream), [&] { return real.call(stream, rest...); });
}

}  // namespace medusa
