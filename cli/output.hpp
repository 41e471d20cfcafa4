// What the commands print. Results go to standard output; progress, warnings and errors to standard error.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "serialization/records.hpp"

namespace medusa::cli {

// Writes to standard output. Throws if not all of the text can be written.
void print(std::string_view text);
// Prints one line with its control characters escaped, since most lines hold text from the user.
void print_line(std::string_view line);

// Returns the action's status, or logs its error and returns failure_status.
int reporting_errors(const std::function<int()>& action);

[[nodiscard]] bool is_emulated(const machine_record& machine);
[[nodiscard]] std::string machine_text(const machine_record& machine);
// A duration for people, such as "12 ms" or "3.4 s".
[[nodiscard]] std::string time_text(std::uint64_t microseconds);
// The same, with "(emulated)" if the time was taken on the emulator.
[[nodiscard]] std::string time_text(std::uint64_t microseconds, const machine_record& machine);
// The reason why a stage is not saved in the archive.
[[nodiscard]] std::string why_it_always_runs(const stage_entry& stage);

// A timer for progress messages. The first is due after five seconds, and later ones less and less often.
class progress {
 public:
  [[nodiscard]] bool is_due();
  [[nodiscard]] double seconds() const;

 private:
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  double next_ = 5;
};

}  // namespace medusa::cli
