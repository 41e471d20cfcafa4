// The moments that divide a start into phases. In a capture, each process notes them in one shared file.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace medusa {

enum class milestone : std::uint32_t { cuda_used, first_stage, ready };

// The names of the phases that end at the first two milestones.
inline constexpr const char* phase_before_cuda = "until CUDA is used";
inline constexpr const char* phase_before_stages = "until the first stage";

struct milestone_passed {
  std::uint64_t time = 0;  // as boot_time() gives it
  std::int32_t process = 0;
  milestone which = milestone::cuda_used;
};

// Microseconds since boot. All processes share this clock, and the kernel gives their start times in it.
[[nodiscard]] std::uint64_t boot_time();

// `folder` is the start's folder of journals. A failure is ignored, since it only shortens a summary.
void write_milestone(const std::string& folder, milestone which) noexcept;
[[nodiscard]] std::vector<milestone_passed> read_milestones(const std::string& folder);

}  // namespace medusa
