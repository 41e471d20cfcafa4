// The bytes of a journal: a notice, then records, each of which is a header and then a chunk's zstd frame or
// an entry. Entries are small, and are not compressed.
//
// A writer that fails must say so when nothing more fits on the disk. It has two ways that need no room:
// it puts the reason into the notice, which is zeros until then, and it sets the file's sticky bit. If it
// cannot even create its file, it sets the folder's sticky bit.
#pragma once

#include "serialization/container.hpp"

namespace medusa {

inline constexpr std::string_view journal_extension = ".journal";
inline constexpr std::size_t journal_notice_bytes = 512;

struct journal_record_header {
  chunk_row row;
  std::uint64_t kind = 0;  // 0 for a chunk, or else 1 + the entry's index in journal_entry
  std::uint64_t checksum = 0;
};

}  // namespace medusa
