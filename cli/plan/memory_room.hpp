// How much memory this process's container has left.
#pragma once

#include <cstdint>
#include <string>

namespace medusa::cli {

// The least of the host's available memory and of what each enclosing control group, of version 1 or 2, still
// allows. Cached files count as free, since Linux drops them when it needs the room. Tests give another
// `root` for /proc and the groups' folders.
[[nodiscard]] std::uint64_t memory_room(const std::string& root = "");

}  // namespace medusa::cli
