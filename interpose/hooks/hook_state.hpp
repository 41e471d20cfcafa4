// How a hook's handler reaches the session, and what Medusa knows of the process.
#pragma once

#include "interpose/session/session.hpp"

namespace medusa {

inline session& the_session() { return session::using_cuda(); }

inline process_state& process() {
  static_cast<void>(session::using_cuda());
  return this_process();
}

}  // namespace medusa
