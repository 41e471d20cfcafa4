// The bytes of an archive file, which docs/archive-format.md describes. Journals hold chunks the same way.
#pragma once

#include <array>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "serialization/chunks.hpp"
#include "support/error.hpp"
#include "support/file.hpp"

namespace medusa {

inline constexpr std::array<char, 8> archive_magic{'\x89', 'M', 'E', 'D', 'U', 'S', 'A', '\n'};

// Every version keeps the magic, the version and the checksum where they are.
struct archive_header {
  std::array<char, 8> magic = archive_magic;
  std::uint32_t version = 0;
  std::uint32_t chunks = 0;
  std::uint64_t file_size = 0;
  chunk_id index;
  digest table;
  std::uint64_t checksum = 0;  // of the bytes before it
};
static_assert(sizeof(archive_header) == 64);

struct chunk_row {
  chunk_id id;
  std::uint32_t size = 0;
  std::uint32_t frame_size = 0;
  std::uint64_t checksum = 0;  // of the frame
};
static_assert(sizeof(chunk_row) == 32);

struct packed_chunk {
  chunk_row row;
  std::string frame;  // one zstd frame
};

struct chunk_location {
  chunk_row row;
  std::uint64_t offset = 0;
};

template <typename Plain>
  requires std::has_unique_object_representations_v<Plain>
[[nodiscard]] std::string_view bytes_of(const Plain& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <typename Plain>
[[nodiscard]] Plain from_bytes(std::string_view bytes) {
  if (bytes.size() < sizeof(Plain)) fail("{} bytes cannot hold a record of {}", bytes.size(), sizeof(Plain));
  Plain value;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

[[nodiscard]] inline std::uint64_t checksum_of(std::string_view bytes) { return digest_of(bytes).low; }

// Computes the checksum of a header. The header's last member holds the checksum, and is left out.
template <typename Header>
[[nodiscard]] std::uint64_t checksum_for(const Header& header) {
  return checksum_of(bytes_of(header).substr(0, sizeof header - sizeof header.checksum));
}

// Compresses a chunk. `id` is the digest of `bytes`. Throws damaged_archive if the chunk is too large.
[[nodiscard]] packed_chunk pack(std::string_view bytes, const chunk_id& id);

// The functions below throw a damaged_archive that names the file.
[[noreturn]] void fail_as_damaged(const file& in, std::string_view why);
[[nodiscard]] std::string read_stored(const file& in, std::uint64_t offset, std::size_t bytes);
void check_limits(const file& in, const chunk_row& row);
void check_frame(const file& in, const chunk_location& chunk, std::string_view frame);
[[nodiscard]] packed_chunk read_packed(const file& in, const chunk_location& chunk);
[[nodiscard]] std::string read_chunk(const file& in, const chunk_location& chunk);

// Reads many small parts of a file at once, since a read may be a round trip to a file server.
class read_window {
 public:
  // The window reads ahead no further than the offset `end`.
  read_window(const file& in, std::uint64_t end) : in_(in), end_(end) {}

  // The returned bytes are valid until the next call. Throws as read_stored does.
  [[nodiscard]] std::string_view at(std::uint64_t offset, std::size_t bytes);

 private:
  const file& in_;
  std::uint64_t end_;
  range held_;
  std::string bytes_;
};

// The sorted paths of a folder's entries that end in `extension`, without those whose names begin with a dot.
[[nodiscard]] std::vector<std::string> files_in(const std::string& folder, std::string_view extension);

}  // namespace medusa
