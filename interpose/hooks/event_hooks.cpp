#include "interpose/hooks/event_hooks.hpp"

#include <chrono>
#include <thread>

#include "interpose/hooks/side_effect_hooks.hpp"

namespace medusa {
namespace {

constinit thread_local bool thread_waits = false;

}  // namespace

void wait_in_event_queries(bool enabled) { thread_waits = enabled; }

CUresult on_create_event(const original<PFN_cuEventCreate_v2000>& real, CUevent* event, unsigned flags) {
  const CUresult status = real.call(event, flags);
  if (status == CUDA_SUCCESS) the_session().note_event_created(*event, flags);
  return status;
}

CUresult on_destroy_event(const original<PFN_cuEventDestroy_v4000>& real, CUevent event) {
  the_session().note_event_destroying(event);
  return real.call(event);
}

// Only the process that opened an event has it, and its exporter is another in each start.
CUresult on_open_ipc_event(const original<PFN_cuIpcOpenEventHandle_v4010>& real, CUevent* event,
                           CUipcEventHandle handle) {
  const CUresult status = on_lasting_change(real, event, handle);
  if (status == CUDA_SUCCESS)
    the_session().note_event_created(*event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
  return status;
}

CUresult on_stream_wait(const original<PFN_cuStreamWaitEvent_v3020>& real, CUstream stream, CUevent event,
                        unsigned flags) {
  const CUresult status = real.call(stream, event, flags);
  if (status == CUDA_SUCCESS) the_session().note_event_awaited(real, event, real.stream(stream));
  return status;
}

CUresult on_host_wait(const original<PFN_cuEventSynchronize_v2000>& real, CUevent event) {
  const CUresult status = real.call(event);
  if (status == CUDA_SUCCESS) the_session().note_event_awaited(real, event, nullptr);
  return status;
}

// It repeats the query, so that the program gets exactly the errors that a query can give.
CUresult on_query_event(const original<PFN_cuEventQuery_v2000>& real, CUevent event) {
  CUresult result = real.call(event);
  for (; thread_waits && result == CUDA_ERROR_NOT_READY; result = real.call(event))
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  if (result == CUDA_SUCCESS) the_session().note_event_awaited(real, event, nullptr);
  return result;
}

}  // namespace medusa
