// Chooses the session of this process.

#include <pthread.h>

#include "interpose/session/mode.hpp"
#include "interpose/session/phases.hpp"
#include "interpose/session/recording_session.hpp"
#include "interpose/session/restoring_session.hpp"
#include "support/settings.hpp"
#include "support/streams.hpp"

namespace medusa {
namespace {

class off_session final : public session {};
constinit off_session off;

session& make_session() {
  log_as_guest();
  const std::string journal = settings::text(settings::journal);
  if (current_mode() == mode::record) return *new recording_session(this_process(), journal);
  return *new restoring_session(
      this_process(), {settings::text(settings::archive), settings::is_on(settings::strict),
                       settings::text(settings::report), settings::text(settings::timeline), journal});
}

}  // namespace

// A forked child must not touch its parent's session, whose locks another thread may have held at the fork.
session& session::get() {
  if (current_mode() == mode::off) return off;
  static session& only = make_session();
  return only;
}

session& session::using_cuda() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, turn_off);
  resolve_functions(api_provider::driver);
  session& current = get();
  pass_milestone(milestone::cuda_used);
  return current;
}

process_state& this_process() {
  static process_state& only = *new process_state();
  return only;
}

}  // namespace medusa
