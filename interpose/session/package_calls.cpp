// The calls through which the Python package reports on a start; see python/medusa_cuda/_reporting.py. They
// are no part of the C API, and do nothing unless the process restores.

#include "interpose/session/mode.hpp"
#include "interpose/session/restoring_session.hpp"
#include "restore/reporting/wording.hpp"

namespace medusa {
namespace {

void if_restoring(const std::function<void(restoring_session&)>& work) noexcept {
  const caller_state_guard guard;
  try {
    if (current_mode() == mode::restore) work(static_cast<restoring_session&>(session::get()));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): reporting must not stop a start
  }
}

}  // namespace
}  // namespace medusa

#pragma GCC visibility push(default)
extern "C" {

void medusa_package_reword_misses(medusa::rewording_function reword) { medusa::set_rewording(reword); }

// The plugin leaves this start to the engine. With a null `reason`, another process has reported that.
void medusa_package_decline(const char* reason, const char* message) {
  medusa::if_restoring([&](medusa::restoring_session& session) {
    session.decline(reason != nullptr ? std::optional(medusa::cause_report{reason, message}) : std::nullopt);
  });
}

// Calls `take` with `tally_of` this start so far.
void medusa_package_tally(void (*take)(const char*)) {
  medusa::if_restoring([&](medusa::restoring_session& session) { take(session.tally().c_str()); });
}
}
#pragma GCC visibility pop
