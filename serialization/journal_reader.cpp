#include "serialization/journal_reader.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "serialization/journal_format.hpp"
#include "serialization/schema.hpp"
#include "serialization/wire.hpp"

namespace medusa {
namespace {

bool is_marked_as_failed(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) fail_with_errno("cannot examine " + path);
  return (status.st_mode & S_ISVTX) != 0;
}

template <std::size_t Index = 0>
journal_entry decode_entry(std::uint64_t index, std::string_view bytes) {
  if constexpr (Index == std::variant_size_v<journal_entry>) {
    fail<damaged_archive>("a journal has an unknown entry: are medusa and libmedusa.so of one release?");
  } else if (index != Index) {
    return decode_entry<Index + 1>(index, bytes);
  } else {
    return wire::decode<std::variant_alternative_t<Index, journal_entry>>(bytes, "a journal's entry");
  }
}

}  // namespace

journal_reader::journal_reader(const std::string& path)
    : in_(file::open_regular(path)), next_(journal_notice_bytes) {}

void journal_reader::check_writer() const {
  const bool is_marked = is_marked_as_failed(in_.path());
  std::string notice = read_stored(in_, 0, std::min<std::uint64_t>(in_.size(), journal_notice_bytes));
  std::erase(notice, '\0');
  if (!notice.empty()) fail("a process could not keep its journal: {}", notice);
  if (is_marked) fail("a process could not write its journal, {}. Is the disk full?", in_.path());
}

std::vector<journal_entry> journal_reader::read_new_entries() {
  const std::uint64_t size = in_.size();
  check_writer();
  std::vector<journal_entry> entries;
  read_window window(in_, size);
  while (next_ + sizeof(journal_record_header) <= size) {
    const auto header = from_bytes<journal_record_header>(window.at(next_, sizeof(journal_record_header)));
    if (header.checksum != checksum_for(header)) {
      fail_as_damaged(in_, fmt::format("the record at byte {} does not match its checksum", next_));
    }
    if (header.kind == 0) check_limits(in_, header.row);
    const chunk_location chunk{header.row, next_ + sizeof header};
    if (chunk.offset + chunk.row.frame_size > size) break;
    if (header.kind == 0) {
      chunks_.emplace(chunk.row.id, chunk);
    } else {
      const std::string_view bytes = window.at(chunk.offset, chunk.row.frame_size);
      check_frame(in_, chunk, bytes);
      entries.push_back(decode_entry(header.kind - 1, bytes));
    }
    next_ = chunk.offset + chunk.row.frame_size;
  }
  ends_in_a_part_ = next_ != size;
  return entries;
}

bool journal_reader::is_writer_alive() const {
  struct flock whole{.l_type = F_RDLCK};
  return fcntl(in_.number(), F_GETLK, &whole) == 0 && whole.l_type != F_UNLCK;
}

const chunk_location& journal_reader::find(const chunk_id& id) const {
  const auto found = chunks_.find(id);
  if (found == chunks_.end()) fail_as_damaged(in_, "it lacks chunk " + id.hex());
  return found->second;
}

std::string journal_reader::get(const chunk_id& id) const { return read_chunk(in_, find(id)); }
packed_chunk journal_reader::get_packed(const chunk_id& id) const { return read_packed(in_, find(id)); }

std::vector<std::string> journals_in(const std::string& folder) {
  if (is_marked_as_failed(folder))
    fail("a process could not create its journal in {}. Is the disk full?", folder);
  return files_in(folder, journal_extension);
}

}  // namespace medusa
