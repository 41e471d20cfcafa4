// The outcome of each request of a live run, and the series of TTFTs that is computed from them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "evaluation/input/trace.hpp"
#include "evaluation/results.hpp"

namespace medusa::eval {

inline constexpr const char* ok_status = "ok";
inline constexpr const char* failed_status = "failed";
inline constexpr const char* interrupted_status = "interrupted";

// Times are seconds from the planned arrival.
struct request_outcome {
  request planned;
  std::string status = interrupted_status;
  std::string error;
  std::optional<int> slot;
  bool started_worker = false;
  std::optional<double> sent;
  std::optional<double> ttft;
  std::optional<double> ended;
  int tokens = 0;
};

struct ttft_run {
  std::vector<request_outcome> requests;
  double seconds = 0;  // until the last slot was free
};

// Pools the repeats. A failed request counts as slower than every other.
[[nodiscard]] inline ttft_series pooled_series(std::string name, std::string origin,
                                               const std::vector<ttft_run>& runs) {
  ttft_series series{.name = std::move(name), .origin = std::move(origin)};
  std::vector<double> samples;
  double seconds = 0;
  for (const ttft_run& run : runs) {
    seconds += run.seconds;
    for (const request_outcome& each : run.requests) {
      if (each.status == interrupted_status) series.complete = false;
      if (each.status == failed_status) {
        ++series.failed;
      } else if (each.ttft) {
        samples.push_back(*each.ttft);
      }
    }
  }
  if (series.complete && seconds > 0) series.throughput = static_cast<double>(samples.size()) / seconds;
  series.count = samples.size() + series.failed;
  set_samples(series, std::move(samples), *series.count);
  return series;
}

}  // namespace medusa::eval
