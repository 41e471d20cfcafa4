#include "serialization/journal.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>

#include "serialization/journal_format.hpp"
#include "serialization/schema.hpp"
#include "serialization/wire.hpp"

namespace medusa {
namespace {

constexpr std::size_t most_waiting_bytes = 64 << 10;

void mark_as_failed(const std::string& path) {
  if (struct stat status{}; stat(path.c_str(), &status) == 0)
    (void)chmod(path.c_str(), status.st_mode | S_ISVTX);
}

file create_in(const std::string& folder) {
  try {
    // Process ids repeat across PID namespaces.
    return {fmt::format("{}/{}-{:016x}{}", folder, getpid(), random_number(), journal_extension),
            O_WRONLY | O_CREAT | O_EXCL, 0600};
  } catch (const error&) {
    mark_as_failed(folder);
    throw;
  }
}

void add_record(std::string& records, std::uint64_t kind, const chunk_row& row, std::string_view frame) {
  journal_record_header header{.row = row, .kind = kind};
  header.checksum = checksum_for(header);
  records.reserve(records.size() + sizeof header + frame.size());
  records.append(bytes_of(header)).append(frame);
}

}  // namespace

struct journal_writer::state {
  file out;
  std::mutex mutex;
  std::unordered_set<chunk_id, digest_hash> stored;
  std::string waiting;  // the records of small chunks, which go out with the next write
  std::string failure;

  // The caller of `write` and `give_up` holds the mutex.
  void write(std::string records) {
    if (!failure.empty()) throw error(failure);
    if (!waiting.empty()) records.insert(0, waiting);
    waiting.clear();
    try {
      out.write(records);
    } catch (const error& problem) {
      give_up(problem.what());
      throw;
    }
  }

  void give_up(const char* why) {
    if (!failure.empty()) return;
    failure = why;
    const std::size_t size = std::min(failure.size(), journal_notice_bytes);
    // If this fails, the mark alone tells the reader.
    [[maybe_unused]] const ssize_t written =
        pwrite(out.number(), failure.data() + failure.size() - size, size, 0);
    mark_as_failed(out.path());
  }
};

journal_writer::journal_writer(const std::string& folder) : state_(new state{create_in(folder)}) {
  // The lock ends with this process, and a forked child does not inherit it. So it tells the reader that the
  // writer is alive.
  const struct flock whole{.l_type = F_WRLCK};
  fcntl(state_->out.number(), F_SETLK, &whole);
  state_->write(std::string(journal_notice_bytes, '\0'));
}

journal_writer::~journal_writer() = default;

chunk_id journal_writer::put(std::string_view bytes) {
  const chunk_id id = digest_of(bytes);
  std::unique_lock lock(state_->mutex);
  if (state_->failure.empty() && state_->stored.contains(id)) return id;
  lock.unlock();
  const packed_chunk chunk = pack(bytes, id);
  std::string record;
  add_record(record, 0, chunk.row, chunk.frame);
  lock.lock();
  if (!state_->failure.empty()) throw error(state_->failure);
  if (!state_->stored.insert(id).second) return id;
  if (state_->waiting.size() + record.size() <= most_waiting_bytes) {
    state_->waiting += record;
  } else {
    state_->write(std::move(record));
  }
  return id;
}

void journal_writer::append_all(std::span<const journal_entry> entries) {
  try {
    std::string records;
    std::string bytes;
    for (const journal_entry& entry : entries) {
      bytes = std::visit([&](const auto& typed) { return wire::encode(typed, std::move(bytes)); }, entry);
      if (bytes.size() > limits::chunk_bytes)
        fail("an entry of {} bytes is too large for a journal", bytes.size());
      const auto size = static_cast<std::uint32_t>(bytes.size());
      add_record(records, entry.index() + 1, {{}, size, size, checksum_of(bytes)}, bytes);
    }
    const std::lock_guard lock(state_->mutex);
    state_->write(std::move(records));
  } catch (const std::exception& problem) {
    // A journal that has lost an entry, for whatever reason, no longer describes its start.
    const std::lock_guard lock(state_->mutex);
    state_->give_up(problem.what());
    throw;
  }
}

}  // namespace medusa
