// The files of `--report` and `--timeline`. A mistaken path must not cost the user a file, so Medusa replaces
// only what it has written itself.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "support/file.hpp"

namespace medusa {

// Returns 1 or 2 if `path` leads to the file that is open on that descriptor, as /dev/stdout does.
[[nodiscard]] std::optional<int> standard_descriptor_at(const std::string& path);

// Opens a regular file for reading and writing, and creates it if it is missing. It throws for anything else,
// without opening it, since opening a device can already have an effect.
[[nodiscard]] file open_destination(const std::string& path);

// Returns up to `count` bytes from the beginning. Another process may be emptying the file meanwhile.
[[nodiscard]] std::string first_bytes(const file& target, std::size_t count);

// Throws the error for a file that holds something other than `what`, such as "a report".
[[noreturn]] void refuse_to_replace(const file& target, std::string_view what);

}  // namespace medusa
