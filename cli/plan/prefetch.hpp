// Reads a start's files into the page cache before the program asks for them.
#pragma once

#include "serialization/start_plan.hpp"

namespace medusa::cli {

// How many bytes may be read ahead with `room` bytes of memory left, so that neither the program's own memory
// nor later files push the first ones out again.
[[nodiscard]] std::uint64_t prefetch_budget(std::uint64_t room, std::uint64_t program_memory);

// Reads in order, on several threads, until `budget` bytes are used up. A file that is missing or is no
// regular file is skipped. Returns how many bytes are now cached.
std::uint64_t prefetch(const std::vector<read_file_record>& reads, std::uint64_t budget);

}  // namespace medusa::cli
