// Reads an archive file.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "serialization/chunks.hpp"

namespace medusa {

inline constexpr std::uint32_t archive_format_version = 1;

// The archive was written by a later release, in a format that this release cannot read.
class unknown_archive_version : public error {
 public:
  using error::error;
};

class archive final : public chunk_source {
 public:
  // Reads the header and the index. Throws damaged_archive or unknown_archive_version, and a plain
  // error if the file cannot be opened. The file stays open, so replacing it does no harm.
  explicit archive(const std::string& path);
  ~archive() override;

  [[nodiscard]] const std::string& path() const;
  [[nodiscard]] const index_record& index() const;
  [[nodiscard]] std::string get(const chunk_id& id) const override;
  [[nodiscard]] std::uint64_t size_of(const chunk_id& id) const override;

  [[nodiscard]] std::uint64_t file_size() const;
  // The bytes of the file that a chunk takes, with its row of the table.
  [[nodiscard]] std::uint64_t stored_size_of(const chunk_id& id) const;

  // The place of the origin, if the archive has one: see origin.hpp.
  [[nodiscard]] chunk_id first_chunk() const;
  // The place of the start plan, if the archive has one: see start_plan.hpp.
  [[nodiscard]] std::optional<chunk_id> chunk_before_index() const;

  // Checks every stored byte against its checksum, without decompressing. Throws damaged_archive.
  void check_whole() const;

 private:
  struct state;
  std::unique_ptr<state> state_;
};

// The name that earlier releases gave a machine's archive in a folder. Today's names begin in the same way.
[[nodiscard]] std::string archive_name_for(const machine_record& machine);

// The paths of a folder's *.medusa files, sorted.
[[nodiscard]] std::vector<std::string> archives_in(const std::string& folder);

}  // namespace medusa
