// What the hooks' handlers reach of the session.
#pragma once

#include "interpose/original.hpp"
#include "interpose/session.hpp"

namespace medusa {

inline process_state& process() { return session::using_cuda().process; }

// The stage that this thread is recording. Null also when the call is NCCL's own.
inline stage_recorder* stage_of(const call_site& site) {
  stage_recorder* stage = session::using_cuda().recording_stage();
  return stage != nullptr && !is_called_by_nccl(site.caller) ? stage : nullptr;
}

struct stream_capture {
  std::uint64_t id = 0;
  bool is_active = false;  // or else it has been invalidated
};

inline std::optional<stream_capture> capture_of(CUstream stream) {
  if (stream == CU_STREAM_LEGACY) return std::nullopt;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  MEDUSA_CUDA(cuStreamGetCaptureInfo, stream, &status, &id, nullptr, nullptr, nullptr, nullptr);
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return std::nullopt;
  return stream_capture{id, status == CU_STREAM_CAPTURE_STATUS_ACTIVE};
}

// Makes a call that takes device memory. Graphs that were prepared in the background give way to it.
template <typename Call>
CUresult with_room(const Call& call) {
  session& medusa = session::using_cuda();
  graph_preparer* const preparer = medusa.preparer();
  const CUresult status = call();
  if (preparer == nullptr) return status;
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    medusa.unstaged()->give_way();
    return call();
  }
  preparer->note_progress();
  return status;
}

}  // namespace medusa
