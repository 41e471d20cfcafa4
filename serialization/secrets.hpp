// Keeps secrets among a program's arguments and config out of archives, reports and logs.
#pragma once

#include "serialization/records.hpp"

namespace medusa {

// Replaces each value that looks like a secret with a short digest, which still shows whether the value has
// changed. It changes nothing in its own result, so it also serves to compare an older archive's config.
[[nodiscard]] config_record without_secrets(config_record config);

}  // namespace medusa
