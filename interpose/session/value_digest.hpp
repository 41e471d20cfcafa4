// A stage that runs although an archive is in use must put the values that it put at capture, or later stages
// miss. The archive holds a digest of them.
#pragma once

#include <string_view>

#include "support/digest.hpp"
#include "support/range_set.hpp"

namespace medusa {

// Adds a value to the digest of a stage's values so far. Pointers to memory outside `fixed_range` are left
// out, because that memory has other addresses in each start. Low addresses cannot be told from numbers, and
// stay in.
[[nodiscard]] digest with_value(const digest& so_far, std::string_view key, std::string_view bytes,
                                range fixed_range);

}  // namespace medusa
