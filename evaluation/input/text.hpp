// Reading text files, and comparing the words in them.
#pragma once

#include <string>
#include <string_view>

namespace medusa::eval {

// Returns the file's contents as UTF-8, with "\n" as the line ending and plain spaces for no-break ones.
[[nodiscard]] std::string read_text(const std::string& path);

// The text without spaces and tabs at its ends.
[[nodiscard]] std::string_view trimmed(std::string_view text);

// The form in which column names and keywords are compared: lower case, with no spaces or punctuation.
// Characters outside ASCII are kept, so that "arrival (µs)" is not taken for "arrival_s".
[[nodiscard]] std::string plain_name(std::string_view name);

}  // namespace medusa::eval
