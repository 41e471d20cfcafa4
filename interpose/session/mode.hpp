// What the environment asks of Medusa in this process. It decides which session is made, and which hooks are
// active. Finding out costs no allocation and no CUDA call, so it is safe inside dlsym.
#pragma once

namespace medusa {

enum class mode {
  off,      // MEDUSA_DISABLE, or the child of a fork after CUDA was used
  idle,     // preloaded with no archive: it hooks nothing, but still votes
  record,   // a start that `medusa capture` records
  restore,  // also when the archive turns out to be missing
};

[[nodiscard]] mode current_mode() noexcept;
// Whether this is a start of `medusa capture`, which either records or checks.
[[nodiscard]] bool is_capture_start() noexcept;
void turn_off() noexcept;

}  // namespace medusa
