#include "serialization/pending_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "support/digest.hpp"
#include "support/error.hpp"

namespace medusa {
namespace {

std::string folder_of(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  return slash == std::string::npos ? "./" : path.substr(0, slash + 1);
}

std::string path_of_descriptor(int number) { return fmt::format("/proc/self/fd/{}", number); }

}  // namespace

pending_file::pending_file(std::string path)
    : path_(std::move(path)),
      folder_(folder_of(path_)),
      temporary_path_(fmt::format("{}.medusa-{:016x}.tmp", folder_, random_number())),
      contents_(path_, create()) {
  // The lock tells a later capture that this is no leftover. A volume may have no locks.
  (void)flock(contents_.number(), LOCK_EX | LOCK_NB);
}

pending_file::~pending_file() {
  if (has_name_) unlink(temporary_path_.c_str());
}

descriptor pending_file::create() {
  descriptor nameless(open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
  if (nameless && access(path_of_descriptor(nameless.get()).c_str(), F_OK) == 0) return nameless;
  descriptor named(open(temporary_path_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
  if (!named) fail_with_errno("cannot write " + path_);
  has_name_ = true;
  return named;
}

bool pending_file::was_removed() const { return has_name_ && access(temporary_path_.c_str(), F_OK) != 0; }

void pending_file::publish() {
  // A file system without permissions refuses the change, and then there are none to keep.
  if (struct stat old{}; stat(path_.c_str(), &old) == 0) (void)fchmod(contents_.number(), old.st_mode & 0777);
  if (fsync(contents_.number()) != 0) fail_with_errno("cannot write " + path_);
  if (!has_name_ && linkat(AT_FDCWD, path_of_descriptor(contents_.number()).c_str(), AT_FDCWD,
                           temporary_path_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    fail_with_errno("cannot write " + path_);
  }
  has_name_ = true;
  if (std::rename(temporary_path_.c_str(), path_.c_str()) != 0) fail_with_errno("cannot replace " + path_);
  has_name_ = false;

  // A folder that cannot be read, or a file system that cannot flush folders, is no fault of this file.
  const descriptor folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder && fsync(folder.get()) != 0 && errno != EINVAL) {
    fail_with_errno(path_ + " is written, but a power cut may undo that: cannot flush its folder");
  }
}

}  // namespace medusa
