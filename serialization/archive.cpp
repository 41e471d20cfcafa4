#include "serialization/archive.hpp"

#include <algorithm>

#include "serialization/container.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

constexpr std::string_view extension = ".medusa";

archive_header read_header(const file& in) {
  const std::uint64_t size = in.size();
  if (size == 0) fail_as_damaged(in, "it is empty");
  const std::string bytes = read_stored(in, 0, std::min<std::uint64_t>(size, sizeof(archive_header)));
  if (!bytes_of(archive_magic).starts_with(bytes.substr(0, archive_magic.size()))) {
    fail<damaged_archive>("{} is not a Medusa archive, or its first bytes are damaged", in.path());
  }
  if (size < sizeof(archive_header)) fail_as_damaged(in, "it is truncated inside its header");
  const auto header = from_bytes<archive_header>(bytes);
  if (header.checksum != checksum_for(header)) fail_as_damaged(in, "its header does not match its checksum");
  if (header.version != archive_format_version) {
    fail<unknown_archive_version>("{} has format version {}, and Medusa {} reads version {}", in.path(),
                                  header.version, MEDUSA_VERSION, archive_format_version);
  }
  if (size < header.file_size) {
    fail_as_damaged(in, fmt::format("it is truncated to {} of its {} bytes", size, header.file_size));
  }
  if (size > header.file_size) {
    fail_as_damaged(in, fmt::format("it has {} after its end", count_text(size - header.file_size, "byte")));
  }
  return header;
}

// The frames and the table fill the file after its header, so every byte is under a checksum.
std::vector<chunk_location> read_table(const file& in, const archive_header& header) {
  if (header.chunks > limits::archive_chunks) {
    fail_as_damaged(in,
                    fmt::format("its {} chunks pass the limit of {}", header.chunks, limits::archive_chunks));
  }
  const std::uint64_t size = header.chunks * sizeof(chunk_row);
  if (size > header.file_size - sizeof header) fail_as_damaged(in, "its table is larger than the file");
  const std::string table = read_stored(in, header.file_size - size, size);
  if (digest_of(table) != header.table) fail_as_damaged(in, "its table does not match its checksum");

  std::vector<chunk_location> chunks;
  chunks.reserve(header.chunks);
  std::uint64_t offset = sizeof header;
  for (std::size_t start = 0; start < size; start += sizeof(chunk_row)) {
    const auto row = from_bytes<chunk_row>(std::string_view(table).substr(start));
    check_limits(in, row);
    chunks.push_back({row, offset});
    offset += row.frame_size;
  }
  if (offset != header.file_size - size) fail_as_damaged(in, "its chunks do not fill the file");
  return chunks;
}

// Lower-case letters, digits and dots, with one hyphen for each run of anything else.
std::string slug(std::string_view text) {
  std::string result;
  for (const char each : text.substr(0, 80)) {
    const char lower = each >= 'A' && each <= 'Z' ? static_cast<char>(each - 'A' + 'a') : each;
    if ((lower >= 'a' && lower <= 'z') || (lower >= '0' && lower <= '9') ||
        (lower == '.' && !result.empty())) {
      result += lower;
    } else if (!result.empty() && result.back() != '-') {
      result += '-';
    }
  }
  if (!result.empty() && result.back() != '-') result += '-';
  return result;
}

}  // namespace

struct archive::state {
  file in;
  archive_header header = read_header(in);
  std::vector<chunk_location> chunks = read_table(in, header);  // in the file's order
  std::vector<const chunk_location*> by_id;
  index_record index;

  static const chunk_id& id_of(const chunk_location* chunk) { return chunk->row.id; }

  [[nodiscard]] const chunk_location& find(const chunk_id& id) const {
    const auto found = std::ranges::lower_bound(by_id, id, {}, id_of);
    if (found == by_id.end() || id_of(*found) != id) fail_as_damaged(in, "it lacks chunk " + id.hex());
    return **found;
  }
};

archive::archive(const std::string& path) : state_(new state{file::open_regular(path)}) {
  std::vector<const chunk_location*>& by_id = state_->by_id;
  by_id.reserve(state_->chunks.size());
  for (const chunk_location& chunk : state_->chunks) by_id.push_back(&chunk);
  std::ranges::sort(by_id, {}, state::id_of);
  if (std::ranges::adjacent_find(by_id, {}, state::id_of) != by_id.end()) {
    fail_as_damaged(state_->in, "it holds a chunk twice");
  }
  state_->index = get_index(*this, state_->header.index);
}

archive::~archive() = default;

const std::string& archive::path() const { return state_->in.path(); }
const index_record& archive::index() const { return state_->index; }
std::string archive::get(const chunk_id& id) const { return read_chunk(state_->in, state_->find(id)); }
std::uint64_t archive::size_of(const chunk_id& id) const { return state_->find(id).row.size; }
std::uint64_t archive::file_size() const { return state_->header.file_size; }

std::uint64_t archive::stored_size_of(const chunk_id& id) const {
  return state_->find(id).row.frame_size + sizeof(chunk_row);
}

chunk_id archive::first_chunk() const { return state_->chunks.front().row.id; }

std::optional<chunk_id> archive::chunk_before_index() const {
  const chunk_location* index = &state_->find(state_->header.index);
  return index == state_->chunks.data() ? std::nullopt : std::optional(std::prev(index)->row.id);
}

void archive::check_whole() const {
  read_window window(state_->in, file_size());
  for (const chunk_location& chunk : state_->chunks)
    check_frame(state_->in, chunk, window.at(chunk.offset, chunk.row.frame_size));
}

std::string archive_name_for(const machine_record& machine) {
  const digest both = chain(digest_of(machine.gpu), machine.driver);
  return fmt::format("{}{}{}{}", slug(machine.gpu), slug(machine.driver), both.hex().substr(0, 8), extension);
}

std::vector<std::string> archives_in(const std::string& folder) { return files_in(folder, extension); }

}  // namespace medusa
