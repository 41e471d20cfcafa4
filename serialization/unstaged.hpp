// How an archive holds a program with no Medusa calls, in the records that stages use.
//
// Each process is a rank. Each graph that it instantiated is a stage with no name, which the C API cannot
// make, and with one graph, whose key is its number. A graph that cannot be saved "always runs", and
// follows a stage with no graph, which lists its kernels.
#pragma once

#include <algorithm>

#include "serialization/records.hpp"

namespace medusa::unstaged {

// Keys of a stage's config. The first three tell the processes of a command apart.
inline constexpr const char* arguments_key = "arguments";
inline constexpr const char* device_key = "device";
inline constexpr const char* rank_key = "launcher rank";
// How many times the program had called cuMemGetInfo when it last went on to take much of what was free.
inline constexpr const char* queries_key = "memory queries";

// A value: the edges into nodes with several, as 32-bit `from` and `to`, in the order of each node's list.
inline constexpr const char* joins_key = "joins";

// The subfolder for such a program's journals. If any process begins a stage, the command ignores this
// folder.
inline constexpr const char* journal_folder = "/unstaged";

[[nodiscard]] inline bool is_in(const index_record& index) {
  return !index.ranks.empty() && !index.ranks.front().stages.empty() &&
         index.ranks.front().stages.front().name.empty();
}

[[nodiscard]] inline bool is_graph(const stage_entry& entry) { return entry.graphs != 0; }

// Returns the value of a config key, or an empty string if the key is absent.
[[nodiscard]] inline std::string value_of(const config_record& config, const char* key) {
  const auto found = std::ranges::find(config.entries, key, &config_entry::key);
  return found == config.entries.end() ? "" : found->value;
}

}  // namespace medusa::unstaged
