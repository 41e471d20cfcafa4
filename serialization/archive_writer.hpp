// Writes an archive file. pending_file.hpp then publishes the file atomically.
#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "serialization/container.hpp"

namespace medusa {

class journal_reader;

// The writer stores each chunk once, however many ranks and stages have it.
class archive_writer final : public chunk_sink {
 public:
  // `out` is empty, and outlives this object.
  explicit archive_writer(const file& out);

  chunk_id put(std::string_view bytes) override;
  // Copies a stage's record and the chunks that it names, without compressing them again.
  void copy_stage(const journal_reader& journal, const chunk_id& record);

  // Writes the index, the table and the header. The file is not a valid archive until then.
  void finish(const index_record& index);

 private:
  void add(const packed_chunk& chunk);

  const file& out_;
  std::string unwritten_;  // small frames are collected here, and written together
  std::string table_;
  std::unordered_set<chunk_id, digest_hash> stored_;
  std::uint64_t size_ = sizeof(archive_header);
};

}  // namespace medusa
