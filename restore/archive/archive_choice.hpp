// Finds the archive for this machine, and the part of it for this rank. These functions throw a `miss`, or
// the errors of reading an archive.
#pragma once

#include <memory>

#include "serialization/archive.hpp"

namespace medusa {

// `path` is an archive or a folder of them. Returns the likeliest archive for this machine that holds the
// rank. If none holds it, the result is another one for this machine, which `choose_rank` will refuse.
[[nodiscard]] std::unique_ptr<archive> choose_archive(const std::string& path, const machine_record& machine,
                                                      std::uint32_t rank, std::uint32_t world_size);
// The same, whatever machine the archive is for. A process that has no GPU yet uses this to learn the names
// of its first stages.
[[nodiscard]] std::unique_ptr<archive> any_archive(const std::string& path, std::uint32_t rank = 0,
                                                   std::uint32_t world_size = 1);

[[nodiscard]] const rank_record& choose_rank(const index_record& index, std::uint32_t rank,
                                             std::uint32_t world_size);

}  // namespace medusa
