#include "samples/llm/model/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "samples/llm/log.hpp"

namespace medusa::llm {

mapped_file::mapped_file(const std::filesystem::path& path) {
  std::error_code error;
  const std::size_t size = std::filesystem::file_size(path, error);
  if (error) fail("cannot read it: {}", error.message());
  if (size == 0) fail("the file is empty");
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail("cannot read it: {}", std::strerror(errno));
  void* const address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int cause = errno;
  close(descriptor);
  if (address == MAP_FAILED) fail("cannot map it: {}", std::strerror(cause));

  const std::string_view bytes(static_cast<const char*>(address), size);
  if (bytes.starts_with("version https://git-lfs")) {
    munmap(address, size);
    fail("this is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder");
  }
  bytes_ = bytes;
}

mapped_file::~mapped_file() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

}  // namespace medusa::llm
