// A miss is the finding that a saved stage cannot be restored in this start. The stage then runs normally.
#pragma once

#include <string>

#include "support/error.hpp"

namespace medusa {

// The reasons for a miss. Reports use these names as codes, so they never change. See docs/reference.md.
#define MEDUSA_MISS_REASONS(X) \
  X(archive_missing)           \
  X(archive_damaged)           \
  X(archive_version)           \
  X(gpu_changed)               \
  X(driver_changed)            \
  X(ranks_changed)             \
  X(config_changed)            \
  X(program_changed)           \
  X(library_changed)           \
  X(module_missing)            \
  X(buffer_changed)            \
  X(name_changed)              \
  X(event_unbound)             \
  X(communicator_changed)      \
  X(stage_changed)             \
  X(earlier_miss)              \
  X(range_taken)               \
  X(out_of_memory)             \
  X(driver_error)              \
  X(peer_miss)                 \
  X(graph_changed)             \
  X(graph_not_ready)           \
  X(restore_failed)            \
  X(condition_failed)          \
  X(contents_changed)

enum class reason {
#define MEDUSA_ENUMERATOR(name) name,
  MEDUSA_MISS_REASONS(MEDUSA_ENUMERATOR)
#undef MEDUSA_ENUMERATOR
};

[[nodiscard]] const char* code_of(reason why);

class miss : public error {
 public:
  miss(reason why, const std::string& difference) : error(difference), why_(why) {}

  // Call inside a catch block. Returns the miss that the caught exception amounts to.
  [[nodiscard]] static miss from_current_exception();

  [[nodiscard]] reason why() const { return why_; }
  // Says what differs from the capture, and what the user can do about it.
  [[nodiscard]] std::string message() const;

 private:
  reason why_;
};

template <typename... Arguments>
[[noreturn]] void missed(reason why, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw miss(why, fmt::format(format, std::forward<Arguments>(arguments)...));
}

}  // namespace medusa
