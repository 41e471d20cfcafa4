#include "serialization/archive_writer.hpp"

#include <unistd.h>

#include <utility>

#include "serialization/archive.hpp"
#include "serialization/journal_reader.hpp"

namespace medusa {

archive_writer::archive_writer(const file& out) : out_(out) {
  out_.write(std::string(sizeof(archive_header), '\0'));
}

chunk_id archive_writer::put(std::string_view bytes) {
  const chunk_id id = digest_of(bytes);
  if (!stored_.contains(id)) add(pack(bytes, id));
  return id;
}

void archive_writer::copy_stage(const journal_reader& journal, const chunk_id& record) {
  // Returns whether the archive had the chunk already.
  const auto copy = [&](const chunk_id& id) {
    if (stored_.contains(id)) return true;
    add(journal.get_packed(id));
    return false;
  };
  copy(record);
  const stage_record stage = get_stage(journal, record);
  // The records that these two continue may belong to stages that were not saved.
  (void)get_config_chain(journal, stage.config, copy);
  (void)get_names_chain(journal, stage.names, copy);
  for (const chunk_id& id : chunks_of(stage)) copy(id);
}

void archive_writer::add(const packed_chunk& chunk) {
  if (stored_.size() == limits::archive_chunks) {
    fail<damaged_archive>("the archive passes the limit of {} chunks", limits::archive_chunks);
  }
  unwritten_ += chunk.frame;
  if (unwritten_.size() >= 64 << 10) out_.write(std::exchange(unwritten_, {}));
  size_ += chunk.frame.size();
  table_ += bytes_of(chunk.row);
  stored_.insert(chunk.row.id);
}

void archive_writer::finish(const index_record& index) {
  archive_header header{.version = archive_format_version, .index = put_record(*this, index)};
  header.chunks = static_cast<std::uint32_t>(stored_.size());
  header.file_size = size_ + table_.size();
  header.table = digest_of(table_);
  header.checksum = checksum_for(header);
  out_.write(unwritten_ + table_);
  if (lseek(out_.number(), 0, SEEK_SET) != 0) fail_with_errno("cannot seek in " + out_.path());
  out_.write(bytes_of(header));
}

}  // namespace medusa
