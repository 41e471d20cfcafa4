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

}  // namespace medusa
