// The MEDUSA_* variables. docs/reference.md explains them.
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
// Set by `medusa capture`: the folder for journals. Alone it means "record". With an archive it
// means "restore, build every graph, and tell how that went".
inline constexpr const char* journal = "MEDUSA_JOURNAL";

// The exit status of a process that Medusa ends: a miss under MEDUSA_STRICT, or a failure among ranks.
inline constexpr int fatal_status = 70;

// Empty when it is not set.
[[nodiscard]] std::string text(const char* name);
// False when it is not set, or is empty, 0, false, no or off.
[[nodiscard]] bool is_on(const char* name);
// Decimal or 0x hexadecimal, with an optional K, M, G or T. Throws on anything else.
[[nodiscard]] std::uint64_t number(const char* name, std::uint64_t otherwise);

// The range that a capture allocates from. Throws if the variables do not describe a usable one.
[[nodiscard]] range address_range();
[[nodiscard]] bool is_usable_range(range addresses);

}  // namespace medusa::settings
