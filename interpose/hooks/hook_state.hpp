// How a hook's handler reaches the session, and what Medusa knows of the process.
#pragma once

#include "interpose/session/session.hpp"

namespace medusa {

inline session& the_session() { return session::using_cuda(); }

inline process_state& process() {
  static_cast<void>(session::using_cuda());
  return this_process();
}

// Makes a call that takes device memory, with all the memory free that would be free without Medusa.
inline CUresult with_room(const driver_call& call) {
  process().stream_frees.collect();
  return the_session().with_room(call);
}

}  // namespace medusa
