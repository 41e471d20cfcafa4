#include "cli/plan/prefetch.hpp"

#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "support/file.hpp"

namespace medusa::cli {
namespace {

// Network storage needs several requests in flight to reach its speed.
constexpr int thread_count = 4;
constexpr std::uint64_t piece_bytes = 8 << 20;

struct piece {
  const read_file_record* read;
  range bytes;
};

// Hands out the files' bytes in pieces, in order.
class piece_queue {
 public:
  piece_queue(const std::vector<read_file_record>& reads, std::uint64_t budget)
      : reads_(reads), budget_(budget) {}

  std::optional<piece> take() {
    const std::lock_guard lock(mutex_);
    while (budget_ != 0 && file_ < reads_.size()) {
      const read_file_record& read = reads_[file_];
      const range part = read.parts.empty() ? range{0, read.size} : read.parts[part_];
      const range bytes{part.address + done_, std::min({part.size - done_, piece_bytes, budget_})};
      budget_ -= bytes.size;
      done_ += bytes.size;
      if (done_ == part.size) next_part();
      if (bytes.size != 0) return piece{&read, bytes};
    }
    return std::nullopt;
  }

  // A file that cannot be read takes no memory, and its other pieces need not be tried.
  void give_back(const piece& unread) {
    const std::lock_guard lock(mutex_);
    budget_ += unread.bytes.size;
    if (file_ < reads_.size() && unread.read == &reads_[file_]) next_file();
  }

 private:
  void next_part() {
    done_ = 0;
    if (++part_ >= reads_[file_].parts.size()) next_file();
  }

  void next_file() {
    ++file_;
    part_ = done_ = 0;
  }

  std::mutex mutex_;
  const std::vector<read_file_record>& reads_;
  std::uint64_t budget_;
  std::size_t file_ = 0;
  std::size_t part_ = 0;
  std::uint64_t done_ = 0;  // of that part
};

// Opening a device or a pipe can have an effect, so the path is examined first. The parts of a file that has
// another size now are not the ones that the program will touch.
descriptor open_for(const piece& wanted) {
  const read_file_record& read = *wanted.read;
  struct stat status{};
  if (stat(read.path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  const auto size = static_cast<std::uint64_t>(status.st_size);
  if (read.parts.empty() ? size <= wanted.bytes.address : size != read.size) return {};
  return descriptor(open(read.path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

// mincore(2) would tell more, but only about files that this user may write.
bool is_cached(int in, std::uint64_t offset) {
  char byte = 0;
  const iovec place{&byte, 1};
  return preadv2(in, &place, 1, static_cast<off_t>(offset), RWF_NOWAIT) == 1;
}

// Sending to /dev/null copies nothing. Unlike readahead(2), it reads all that is asked for, and waits for it.
std::uint64_t read_piece(int in, int null, range bytes) {
  if (is_cached(in, bytes.end() - 1) && is_cached(in, bytes.address + bytes.size / 2)) return bytes.size;
  auto offset = static_cast<off_t>(bytes.address);
  const auto end = static_cast<off_t>(bytes.end());
  while (offset < end && sendfile(null, in, &offset, end - offset) > 0) {
  }
  return offset - bytes.address;
}

}  // namespace

std::uint64_t prefetch_budget(std::uint64_t room, std::uint64_t program_memory) {
  return (room - std::min(room, program_memory)) / 10 * 9;
}

std::uint64_t prefetch(const std::vector<read_file_record>& reads, std::uint64_t budget) {
  const file null("/dev/null", O_WRONLY);
  piece_queue queue(reads, budget);
  std::atomic<std::uint64_t> total = 0;
  const auto work = [&] {
    while (const std::optional<piece> next = queue.take()) {
      if (const descriptor in = open_for(*next)) {
        total += read_piece(in.get(), null.number(), next->bytes);
      } else {
        queue.give_back(*next);
      }
    }
  };
  // The threads are detached, because the process is ended as soon as the program is, whatever they are
  // doing.
  const auto finished = std::make_shared<std::latch>(thread_count - 1);
  for (int i = 1; i < thread_count; ++i) {
    try {
      std::thread([work, finished] {
        work();
        finished->count_down();
      }).detach();
    } catch (const std::system_error&) {  // the other threads do its share
      finished->count_down();
    }
  }
  work();
  finished->wait();
  return total;
}

}  // namespace medusa::cli
