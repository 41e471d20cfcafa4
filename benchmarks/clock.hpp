#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

namespace medusa::bench {

// Seconds, on a clock that all processes share.
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double seconds_of(auto&& work) {
  const double start = now();
  work();
  return now() - start;
}

inline double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values.at(static_cast<std::size_t>(share * static_cast<double>(values.size())));
}

inline double median(const std::vector<double>& values) { return quantile(values, 0.5); }

}  // namespace medusa::bench
