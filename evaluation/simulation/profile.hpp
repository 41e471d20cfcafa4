// A profile says how long an engine takes to load, prefill and decode on one kind of device.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace medusa::eval {

using step_times = std::map<int, double>;  // seconds of a decode step, by batch size

struct prefill_time {
  double base = 0;
  double per_token = 0;
};

struct profile {
  std::string model;
  std::string origin;
  int max_batch = 256;
  double process_start = 0;
  std::map<std::string, double, std::less<>> loading;  // by mode
  std::optional<prefill_time> prefill;
  step_times graph_steps;
  step_times eager_steps;

  [[nodiscard]] const step_times& steps(std::string_view mode) const;
  // What the profile lacks to simulate this mode; empty if nothing.
  [[nodiscard]] std::string lacks(std::string_view mode) const;
};

// The time of a decode step at any batch size. It is interpolated between the known sizes, and extrapolated
// from the nearest two beyond them.
[[nodiscard]] double step_seconds(const step_times& known, int batch);

[[nodiscard]] std::vector<std::string> shipped_profiles();
[[nodiscard]] profile load_profile(const std::string& name_or_path);
[[nodiscard]] std::string profile_json(const profile& times);

}  // namespace medusa::eval
