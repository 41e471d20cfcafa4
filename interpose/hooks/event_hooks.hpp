// Queries of events, which a program can ask to have wait: see medusa_wait_in_event_queries.
#pragma once

#include "interpose/session/original.hpp"

namespace medusa {

// Applies to the calling thread.
void wait_in_event_queries(bool enabled);

CUresult on_query_event(const original<PFN_cuEventQuery_v2000>& real, CUevent event);

}  // namespace medusa
