#include "interpose/hooks/event_hooks.hpp"

#include <chrono>
#include <thread>

namespace medusa {
namespace {

constinit thread_local bool thread_waits = false;

}  // namespace

void wait_in_event_queries(bool enabled) { thread_waits = enabled; }

// It repeats the query, so that the program gets exactly the errors that a query can give.
CUresult on_query_event(const original<PFN_cuEventQuery_v2000>& real, CUevent event) {
  CUresult result = real.call(event);
  for (; thread_waits && result == CUDA_ERROR_NOT_READY; result = real.call(event))
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  return result;
}

}  // namespace medusa
