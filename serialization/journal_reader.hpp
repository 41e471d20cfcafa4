// Reads journals, while their processes may still be writing them.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "serialization/container.hpp"
#include "serialization/journal.hpp"

namespace medusa {

class journal_reader final : public chunk_source {
 public:
  explicit journal_reader(const std::string& path);

  // The entries that were appended since the last call. Throws if the writer failed or the file is damaged.
  [[nodiscard]] std::vector<journal_entry> read_new_entries();
  // Whether read_new_entries last stopped at an incomplete record, which is still being written or whose
  // writer was killed.
  [[nodiscard]] bool ends_in_a_part() const { return ends_in_a_part_; }
  [[nodiscard]] bool is_writer_alive() const;

  // `get` and `get_packed` serve only the chunks that read_new_entries has already read past.
  [[nodiscard]] std::string get(const chunk_id& id) const override;
  [[nodiscard]] packed_chunk get_packed(const chunk_id& id) const;

 private:
  void check_writer() const;
  [[nodiscard]] const chunk_location& find(const chunk_id& id) const;

  file in_;
  std::uint64_t next_;
  bool ends_in_a_part_ = false;
  std::unordered_map<chunk_id, chunk_location, digest_hash> chunks_;
};

// The paths of a folder's journals, sorted. Throws if a process could not create its journal.
[[nodiscard]] std::vector<std::string> journals_in(const std::string& folder);

}  // namespace medusa
