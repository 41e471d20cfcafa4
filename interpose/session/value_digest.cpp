#include "interpose/session/value_digest.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <cstring>

#include "runtime/driver/driver.hpp"

namespace medusa {
namespace {

bool points_at_something(std::uint64_t address) {
  char byte = 0;
  const iovec copy{&byte, 1};
  const iovec source{pointer_to(address), 1};
  unsigned type = 0;
  return process_vm_readv(getpid(), &copy, 1, &source, 1, 0) == 1 ||
         MEDUSA_TRY(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == CUDA_SUCCESS;
}

}  // namespace

// Text and numbers can look like addresses too, so a word counts as a pointer only if it points at something.
digest with_value(const digest& so_far, std::string_view key, std::string_view bytes, range fixed_range) {
  std::string steady(bytes);
  for (std::size_t offset = 0; offset + 8 <= steady.size(); offset += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, &steady[offset], sizeof word);
    if (word >> 32 != 0 && word >> 47 == 0 && !fixed_range.holds(word) && points_at_something(word))
      std::memset(&steady[offset], 0, sizeof word);
  }
  return chain(chain(so_far, key), steady);
}

}  // namespace medusa
