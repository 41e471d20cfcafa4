#include "support/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "support/error.hpp"
#include "support/signals.hpp"

namespace medusa {

descriptor::descriptor(int number) : number_(number) {
  if (number < 0 || number > STDERR_FILENO) return;
  number_ = fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(number);
}

descriptor::~descriptor() {
  if (number_ >= 0) close(number_);
}

file::file(std::string path, int flags, unsigned mode)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, mode)) {
  if (!descriptor_) fail_with_errno("cannot open " + path_);
}

file file::open_regular(const std::string& path) {
  file opened(path, O_RDONLY | O_NONBLOCK);
  struct stat status{};
  if (fstat(opened.number(), &status) != 0) fail_with_errno("cannot examine " + path);
  if (!S_ISREG(status.st_mode)) fail("{} is not a regular file", path);
  return opened;
}

std::uint64_t file::size() const {
  struct stat status{};
  if (fstat(number(), &status) != 0) fail_with_errno("cannot examine " + path_);
  return status.st_size;
}

std::string file::read_at(std::uint64_t offset, std::size_t bytes) const {
  std::string result(bytes, '\0');
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(number(), result.data() + done, bytes - done, static_cast<off_t>(offset + done));
    if (count == 0) fail("{} ends early, at byte {}", path_, offset + done);
    if (count < 0 && errno != EINTR) fail_with_errno("cannot read " + path_);
    if (count > 0) done += count;
  }
  return result;
}

std::string file::read_to_end() const {
  std::string result;
  std::array<char, 16384> buffer;
  while (const ssize_t count = read(number(), buffer.data(), buffer.size())) {
    if (count < 0 && errno != EINTR) fail_with_errno("cannot read " + path_);
    if (count > 0) result.append(buffer.data(), count);
  }
  return result;
}

void file::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = write_without_signal(number(), bytes);
    if (count < 0 && errno != EINTR) fail_with_errno("cannot write " + path_);
    if (count > 0) bytes.remove_prefix(count);
  }
}

std::string read_whole_file(const std::string& path) { return file::open_regular(path).read_to_end(); }

}  // namespace medusa
