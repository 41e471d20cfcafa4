// Keeps secrets among a program's arguments and config out of archives, reports and logs.
#pragma once

#include "serialization/records.hpp"

namespace medusa {

// Replaces each value that looks like a secret with a short digest, which still shows whether the value has
// changed. It changes nothing in its own result, so it also serves to compare an older archive's config.
[[nodiscard]] config_record without_secrets(config_record config);
// The same for the words of a command.
[[nodiscard]] std::vector<std::string> words_without_secrets(const std::vector<std::string>& command);

// A digest of the command's words, in which secrets count only by their short digests.
[[nodiscard]] digest digest_of_command(const std::vector<std::string>& command);

}  // namespace medusa
