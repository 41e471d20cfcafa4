// Formatting of messages, and the log.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace medusa {

// Replaces control characters and broken UTF-8 with \xNN, so that text cannot steer a terminal or
// start a line of its own.
[[nodiscard]] std::string printable(std::string_view text);

// Returns the text in double quotes, made printable, and shortened if it is very long.
[[nodiscard]] std::string in_quotes(std::string_view text);

// "512 bytes", "1.5 MiB".
[[nodiscard]] std::string size_text(std::uint64_t bytes);

// "1 graph", "2 graphs".
[[nodiscard]] std::string count_text(std::uint64_t count, std::string_view noun);

// Writes "medusa: <line>" to standard error in one piece, so that ranks' lines do not interleave.
void log_line(std::string_view line) noexcept;

}  // namespace medusa
