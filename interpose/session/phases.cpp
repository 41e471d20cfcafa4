#include "interpose/session/phases.hpp"

#include <array>
#include <atomic>

#include "interpose/session/mode.hpp"
#include "restore/reporting/timeline.hpp"
#include "support/settings.hpp"
#include "support/thread.hpp"

namespace medusa {
namespace {

constexpr std::array phase_names{phase_before_cuda, phase_before_stages, "the stages, until ready"};
constinit std::array<std::atomic<bool>, phase_names.size()> is_passed{};
constinit std::atomic<std::uint64_t> phase_began = 0;

}  // namespace

void pass_milestone(milestone which) noexcept {  // NOLINT(bugprone-exception-escape): only without memory
  const auto number = static_cast<std::size_t>(which);
  if (is_passed[number].load(std::memory_order_relaxed) || is_passed[number].exchange(true) ||
      current_mode() == mode::off)
    return;
  const caller_state_guard guard;
  if (is_capture_start()) write_milestone(settings::text(settings::journal), which);
  const std::uint64_t now = boot_time();
  add_timeline_phase(timeline_row::whole_start, phase_names[number], phase_began.exchange(now), now);
}

}  // namespace medusa
