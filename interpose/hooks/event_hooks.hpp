// Calls that create, open and destroy events, and that wait for them.
#pragma once

#include "interpose/session/original.hpp"

namespace medusa {

// Makes the calling thread's queries wait for their events: see medusa_wait_in_event_queries.
void wait_in_event_queries(bool enabled);

CUresult on_create_event(const original<PFN_cuEventCreate_v2000>& real, CUevent* event, unsigned flags);
CUresult on_destroy_event(const original<PFN_cuEventDestroy_v4000>& real, CUevent event);
CUresult on_open_ipc_event(const original<PFN_cuIpcOpenEventHandle_v4010>& real, CUevent* event,
                           CUipcEventHandle handle);
CUresult on_stream_wait(const original<PFN_cuStreamWaitEvent_v3020>& real, CUstream stream, CUevent event,
                        unsigned flags);
CUresult on_host_wait(const original<PFN_cuEventSynchronize_v2000>& real, CUevent event);
CUresult on_query_event(const original<PFN_cuEventQuery_v2000>& real, CUevent event);

}  // namespace medusa
