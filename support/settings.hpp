// The MEDUSA_* environment variables. docs/reference.md explains them.
#pragma once

#include <cstdint>
#include <string>

#include "support/range_set.hpp"

namespace medusa::settings {

inline constexpr const char* archive = "MEDUSA_ARCHIVE";
inline constexpr const char* disable = "MEDUSA_DISABLE";
inline constexpr const char* strict = "MEDUSA_STRICT";
inline constexpr const char* report = "MEDUSA_REPORT";
inline constexpr const char* timeline = "MEDUSA_TIMELINE";
inline constexpr const char* range_base = "MEDUSA_RANGE_BASE";
inline constexpr const char* range_size = "MEDUSA_RANGE_SIZE";
inline constexpr const char* peer_timeout = "MEDUSA_PEER_TIMEOUT";
inline constexpr const char* patience = "MEDUSA_PATIENCE";
// The folder for journals, which `medusa capture` sets. Without an archive the library then records. With
// one it runs a checking start: it restores, builds every graph, and writes the outcome to a journal.
inline constexpr const char* journal = "MEDUSA_JOURNAL";

// The exit status of a process that Medusa ends: a miss under MEDUSA_STRICT, or a failure among ranks.
inline constexpr int fatal_status = 70;

// Returns the variable's value, or an empty string if it is not set.
[[nodiscard]] std::string text(const char* name);
// Returns false if the variable is not set, or is empty, 0, false, no or off.
[[nodiscard]] bool is_on(const char* name);
// Parses a decimal or 0x hexadecimal number, with an optional K, M, G or T. Throws on anything else.
[[nodiscard]] std::uint64_t number(const char* name, std::uint64_t otherwise);

// How long one rank or host waits for another, or 0 for no limit. Both throw if the variable is no number.
// The second has a longer default, since one rank may load or compile for many minutes more than the others.
[[nodiscard]] std::uint64_t peer_timeout_seconds();
[[nodiscard]] std::uint64_t vote_timeout_seconds();

// The fixed address range that a recording allocates from. Throws if the variables give no usable range.
[[nodiscard]] range address_range();
[[nodiscard]] bool is_usable_range(range addresses);

}  // namespace medusa::settings
