// Reports the phases of the whole start: to the command during a capture, and to the timeline.
#pragma once

#include "serialization/milestones.hpp"

namespace medusa {

// Only the first call for each milestone counts. Safe on several threads.
void pass_milestone(milestone which) noexcept;

}  // namespace medusa
