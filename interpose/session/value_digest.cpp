#include "interpose/session/value_digest.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "runtime/driver/driver.hpp"
#include "runtime/driver/objects.hpp"

namespace medusa {
namespace {

// Tells whether an address lies in readable host memory or in memory that the driver knows.
//
// Asking costs a system call and a driver call, and a table of small integers has a word that looks like an
// address every eight bytes. So after the first few questions it reads the process's memory map, which also
// lists device memory, and asks only about addresses in that.
class address_prober {
 public:
  [[nodiscard]] bool points_at_something(std::uint64_t address) {
    if (++questions_ == questions_without_map) read_map();
    if (mapped_ && !is_in_map(address)) return false;
    const auto [page, is_new] = readable_pages_.try_emplace(address / page_size);
    if (is_new) page->second = is_readable(address);
    unsigned type = 0;
    return page->second || MEDUSA_TRY(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                      address) == CUDA_SUCCESS;
  }

 private:
  static constexpr std::uint64_t questions_without_map = 256;
  static constexpr std::uint64_t page_size = 4096;

  void read_map() {
    try {
      mapped_ = mapped_ranges().all();
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): without /proc, every address is asked about
    }
  }

  [[nodiscard]] bool is_in_map(std::uint64_t address) const {
    const auto found = std::ranges::upper_bound(*mapped_, address, {}, &range::end);
    return found != mapped_->end() && found->holds(address);
  }

  static bool is_readable(std::uint64_t address) {
    char byte = 0;
    const iovec copy{&byte, 1};
    const iovec source{pointer_to(address), 1};
    return process_vm_readv(getpid(), &copy, 1, &source, 1, 0) == 1;
  }

  std::uint64_t questions_ = 0;
  std::optional<std::vector<range>> mapped_;  // sorted
  std::unordered_map<std::uint64_t, bool> readable_pages_;
};

}  // namespace

// Text and numbers can look like addresses too, so a word counts as a pointer only if it points at something.
digest with_value(const digest& so_far, std::string_view key, std::string_view bytes, range fixed_range) {
  std::string steady(bytes);
  address_prober prober;
  for (std::size_t offset = 0; offset + 8 <= steady.size(); offset += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, &steady[offset], sizeof word);
    if (word >> 32 != 0 && word >> 47 == 0 && !fixed_range.holds(word) && prober.points_at_something(word))
      std::memset(&steady[offset], 0, sizeof word);
  }
  return chain(chain(so_far, key), steady);
}

}  // namespace medusa
