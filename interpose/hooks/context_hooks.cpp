#include "interpose/hooks/context_hooks.hpp"

#include "interpose/hooks/hook_state.hpp"

namespace medusa {
namespace {

// Makes a call that may destroy a context. Destroying a context frees cuMemAlloc's memory, but not mapped
// memory such as Medusa's. So Medusa frees that itself, once `is_gone` says that the context is gone.
CUresult end_context(CUcontext context, const driver_call& call, const std::function<bool()>& is_gone) {
  CUresult status = CUDA_SUCCESS;
  const auto destroys = [&] {
    status = call();
    return status == CUDA_SUCCESS && context != nullptr && is_gone();
  };
  const auto end = [&] {
    if (!process().stream_frees.end_context(context, destroys)) return false;
    process().forget_context(context);
    return true;
  };
  if (const std::optional<std::uint32_t> device = process().devices.known_context(context)) {
    the_session().end_context(context, *device, end);
  } else {
    end();
  }
  return status;
}

bool is_primary_active(CUdevice ordinal) {
  unsigned flags = 0;
  int active = 1;
  MEDUSA_CLEAN(cuDevicePrimaryCtxGetState, ordinal, &flags, &active);
  return active != 0;
}

// Returns null if the GPU's primary context is not active.
CUcontext primary_context(CUdevice ordinal) {
  CUcontext context = nullptr;
  static_cast<void>(the_session());
  if (!is_primary_active(ordinal)) return nullptr;
  if (MEDUSA_TRY(cuDevicePrimaryCtxRetain, &context, ordinal) != CUDA_SUCCESS) return nullptr;
  MEDUSA_CLEAN(cuDevicePrimaryCtxRelease, ordinal);
  return context;
}

void stream_capture_has_ended(CUstream stream) {
  process().captures.close(stream);
  try {
    process().memory.free_deferred();
  } catch (const driver_error&) {  // NOLINT(bugprone-empty-catch): the memory waits for the next chance
  }
}

}  // namespace

CUresult on_make_current(const original<PFN_cuCtxSetCurrent_v4000>& real, CUcontext context) {
  const CUresult status = real.call(context);
  if (status == CUDA_SUCCESS && context != nullptr && !is_called_by_nccl(real.caller))
    the_session().note_context_made_current();
  return status;
}

CUresult on_set_limit(const original<PFN_cuCtxSetLimit_v3010>& real, CUlimit limit, std::size_t value) {
  const CUresult status = with_room([&] { return real.call(limit, value); });
  if (status == CUDA_SUCCESS) the_session().note_limit_set(real, limit, value);
  return status;
}

CUresult on_destroy_context(const original<PFN_cuCtxDestroy_v4000>& real, CUcontext context) {
  return end_context(context, [&] { return real.call(context); }, [] { return true; });
}

CUresult on_release_primary(const original<PFN_cuDevicePrimaryCtxRelease_v11000>& real, CUdevice ordinal) {
  return end_context(
      primary_context(ordinal), [&] { return real.call(ordinal); },
      [&] { return !is_primary_active(ordinal); });
}

CUresult on_reset_primary(const original<PFN_cuDevicePrimaryCtxReset_v11000>& real, CUdevice ordinal) {
  return end_context(primary_context(ordinal), [&] { return real.call(ordinal); }, [] { return true; });
}

CUresult begin_stream_capture(CUstream stream, const driver_call& begin) {
  return process().captures.open(stream, begin);
}

CUresult on_end_capture(const original<PFN_cuStreamEndCapture_v10000>& real, CUstream stream,
                        CUgraph* graph) {
  const CUresult status = real.call(stream, graph);
  CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
  if (status != CUDA_SUCCESS) MEDUSA_TRY(cuStreamIsCapturing, real.stream(stream), &state);
  if (state == CU_STREAM_CAPTURE_STATUS_NONE) stream_capture_has_ended(real.stream(stream));
  if (status != CUDA_SUCCESS) the_session().note_stream_capture_failed();
  return status;
}

CUresult on_destroy_stream(const original<PFN_cuStreamDestroy_v4000>& real, CUstream stream) {
  const CUresult status = real.call(stream);
  if (status == CUDA_SUCCESS) stream_capture_has_ended(stream);
  return status;
}

}  // namespace medusa
