#include "interpose/context_hooks.hpp"

#include "interpose/hook_state.hpp"
#include "interpose/mode.hpp"
#include "interpose/write_hooks.hpp"

namespace medusa {
namespace {

// A context does not take mapped memory with it, so Medusa frees that once the context is gone.
CUresult end_context(CUcontext context, const driver_call& call, const std::function<bool()>& is_gone) {
  const std::optional<std::uint32_t> device = process().devices.known_context(context);
  if (!device) {
    const CUresult status = call();
    if (status == CUDA_SUCCESS && context != nullptr && is_gone())
      process().driver_memory.forget_context(context);
    return status;
  }
  CUresult status = CUDA_SUCCESS;
  const auto end = [&]() -> std::optional<std::uint32_t> {
    status = call();
    if (status != CUDA_SUCCESS || !is_gone()) return std::nullopt;
    if (stage_recorder* stage = session::get().recording_stage()) stage->refuse("it destroys a context");
    process().forget_context(*device);
    return device;
  };
  if (executable_graphs* library = session::get().library()) {
    library->while_idle(end);
  } else if (graph_preparer* preparer = session::get().preparer()) {
    preparer->ending_context(context, [&] { return end().has_value(); });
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

// Null unless it is alive, and Medusa may know of memory in it.
CUcontext primary_context(CUdevice ordinal) {
  CUcontext context = nullptr;
  const bool matters = process().devices.known_ordinal(ordinal) || is_capture_start();
  if (!matters || !is_primary_active(ordinal)) return nullptr;
  if (MEDUSA_TRY(cuDevicePrimaryCtxRetain, &context, ordinal) != CUDA_SUCCESS) return nullptr;
  MEDUSA_CLEAN(cuDevicePrimaryCtxRelease, ordinal);
  return context;
}

void capture_has_ended(CUstream stream) {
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
    session::using_cuda().recording()->threads().note_context();
  return status;
}

CUresult on_set_limit(const original<PFN_cuCtxSetLimit_v3010>& real, CUlimit limit, std::size_t value) {
  const CUresult status = with_room([&] { return real.call(limit, value); });
  if (status != CUDA_SUCCESS) return status;
  session& medusa = session::using_cuda();
  note_unrepeatable(real);
  if (graph_recorder* recording = medusa.recording_graphs()) recording->note_limit();
  if (unstaged_start* start = medusa.unstaged()) start->note_limit(limit, value);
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

CUresult begin_capture(CUstream stream, const driver_call& begin) {
  return process().captures.open(stream, begin);
}

CUresult on_end_capture(const original<PFN_cuStreamEndCapture_v10000>& real, CUstream stream,
                        CUgraph* graph) {
  const CUresult status = real.call(stream, graph);
  CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
  if (status != CUDA_SUCCESS) MEDUSA_TRY(cuStreamIsCapturing, real.stream(stream), &state);
  if (state == CU_STREAM_CAPTURE_STATUS_NONE) capture_has_ended(real.stream(stream));

  // Its graph is gone unseen, and a later one could get the handles that the log holds.
  stage_recorder* stage = session::get().recording_stage();
  if (status != CUDA_SUCCESS && stage != nullptr && !stage->collectives().is_empty()) {
    stage->refuse("one of its captures failed after NCCL calls had been captured");
  }
  return status;
}

CUresult on_destroy_stream(const original<PFN_cuStreamDestroy_v4000>& real, CUstream stream) {
  const CUresult status = real.call(stream);
  if (status == CUDA_SUCCESS) capture_has_ended(stream);
  return status;
}

CUresult on_create_event(const original<PFN_cuEventCreate_v2000>& real, CUevent* event, unsigned flags) {
  const CUresult status = real.call(event, flags);
  if (status != CUDA_SUCCESS) return status;
  const std::uint32_t stage_id = session::stage_id();
  session::using_cuda().recording()->seen().note_event(
      *event, {stage_id, flags, stage_id != 0 ? current_context() : nullptr});
  return status;
}

CUresult on_destroy_event(const original<PFN_cuEventDestroy_v4000>& real, CUevent event) {
  if (executable_graphs* library = session::using_cuda().library()) library->withdraw_users_of(event);
  return real.call(event);
}

}  // namespace medusa
