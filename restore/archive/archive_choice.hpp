// Finds the archive for this machine, and the part of it for this rank. These functions throw a `miss`, or
// the errors of reading an archive.
#pragma once

#include <memory>

#include "serialization/archive.hpp"

namespace medusa {

// `path` is an archive or a folder of them.
[[nodiscard]] std::unique_ptr<archive> choose_archive(const std::string& path, const machine_record& machine);
// Opens the first archive at `path`, whatever machine it is for. A process that has no GPU yet uses this to
// learn the names of its first stages.
[[nodiscard]] std::unique_ptr<archive> any_archive(const std::string& path);

[[nodiscard]] const rank_record& choose_rank(const index_record& index, std::uint32_t rank,
                                             std::uint32_t world_size);

}  // namespace medusa
