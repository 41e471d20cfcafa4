// The commands, as docs/commands.md describes them. Each returns its exit status, or throws an error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace medusa::cli {

inline constexpr int failure_status = 1;
inline constexpr int usage_status = 2;

struct options {
  std::string archive;
  std::vector<std::string> command;
  bool emulate = false;

  bool if_missing = false;
  bool no_check = false;
  bool no_ranks = false;
  std::string probe;
  std::string ready_url;
  double timeout = 0;  // seconds for each start; 0 for no limit

  bool strict = false;
  std::string report;
  std::string timeline;

  bool all = false;
  bool json = false;
  std::optional<std::string> dot;
  std::optional<std::uint32_t> rank;

  bool self_test = false;
  std::string self_test_output;
  std::vector<std::string> only;  // the self-test's checks; empty for all
};

int capture(const options& chosen);
int run(const options& chosen);
int fits(const options& chosen);
int verify(const options& chosen);
int inspect(const options& chosen);
int doctor(const options& chosen);
int run_self_test(const options& chosen);

// A parsed command line.
struct invocation {
  int (*action)(const options&) = nullptr;  // null when help, the version or a usage error has been printed
  options chosen;
  int status = 0;  // the exit status when there is no action
};

[[nodiscard]] invocation parse_arguments(std::vector<std::string> arguments);

}  // namespace medusa::cli
