// Finds the archive for this machine. Both functions throw a `miss` or the archive's own errors.
#pragma once

#include <memory>

#include "serialization/archive.hpp"

namespace medusa {

// `path` is an archive or a folder of them.
[[nodiscard]] std::unique_ptr<archive> choose_archive(const std::string& path, const machine_record& machine);
// For a process that has no GPU yet, and only asks what its first stages are.
[[nodiscard]] std::unique_ptr<archive> any_archive(const std::string& path);

[[nodiscard]] const rank_record& choose_rank(const index_record& index, std::uint32_t rank,
                                             std::uint32_t world_size);

}  // namespace medusa
