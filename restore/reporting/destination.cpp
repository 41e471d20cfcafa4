#include "restore/reporting/destination.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/error.hpp"

namespace medusa {

std::optional<int> standard_descriptor_at(const std::string& path) {
  struct stat named{};
  if (stat(path.c_str(), &named) != 0) return std::nullopt;
  for (const int number : {STDOUT_FILENO, STDERR_FILENO}) {
    struct stat opened{};
    if (fstat(number, &opened) == 0 && opened.st_dev == named.st_dev && opened.st_ino == named.st_ino)
      return number;
  }
  return std::nullopt;
}

file open_destination(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) fail("{} is not a regular file", path);
  return {path, O_RDWR | O_CREAT | O_NONBLOCK};
}

std::string first_bytes(const file& target, std::size_t count) {
  std::string bytes(count, '\0');
  const ssize_t found = pread(target.number(), bytes.data(), count, 0);
  if (found < 0) fail_with_errno("cannot read " + target.path());
  bytes.resize(found);
  return bytes;
}

void refuse_to_replace(const file& target, std::string_view what) {
  fail("{} holds something other than {}, and is left as it is. Name another file, or remove this one.",
       target.path(), what);
}

}  // namespace medusa
