// The requests of an experiment: read from a file, or generated.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace medusa::eval {

inline constexpr int most_tokens = 1 << 20;

struct request {
  double arrival = 0;  // seconds
  int prompt_tokens = 1;
  int output_tokens = 1;
};

struct trace {
  std::vector<request> requests;  // by arrival; never empty
  double rate = 0;                // requests a second, as a series is named
  std::string source;
};

[[nodiscard]] trace read_trace(const std::string& path);

struct load_settings {
  double rate = 2;
  double seconds = 60;
  std::size_t requests = 0;  // if not 0, in place of `seconds`
  std::uint64_t seed = 1;
};

// Poisson arrivals from time 0, with lengths like ShareGPT's. One seed gives the same lengths at every rate.
[[nodiscard]] trace generate_trace(const load_settings& load);

[[nodiscard]] std::string trace_csv(const trace& load);

}  // namespace medusa::eval
