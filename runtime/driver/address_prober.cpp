#include "runtime/driver/address_prober.hpp"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "runtime/driver/driver.hpp"
#include "support/file.hpp"

namespace medusa {
namespace {

constexpr std::uint64_t page_size = 4096;
constexpr std::uint64_t huge_mapping = 1ULL << 40;
// Asking the kernel about one page is cheaper than reading the memory map. But a table of integers may have a
// word that looks like an address every eight bytes, and then the map pays.
constexpr std::uint64_t questions_without_map = 256;

enum class page_state { unmapped, untouched, resident };

page_state state_of(std::uint64_t address) {
  unsigned char flags = 0;
  if (mincore(pointer_to(address / page_size * page_size), 1, &flags) != 0) return page_state::unmapped;
  return (flags & 1) != 0 ? page_state::resident : page_state::untouched;
}

bool is_readable(std::uint64_t address) {
  char byte = 0;
  const iovec copy{&byte, 1};
  const iovec source{pointer_to(address), 1};
  return process_vm_readv(getpid(), &copy, 1, &source, 1, 0) == 1;
}

bool driver_knows(std::uint64_t address) {
  unsigned type = 0;
  return MEDUSA_TRY(cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == CUDA_SUCCESS;
}

}  // namespace

std::vector<range> host_mappings() {
  // /proc/self shows no mappings once the main thread has ended.
  const std::string maps = read_whole_file("/proc/thread-self/maps");
  std::vector<range> mappings;
  for (const char* line = maps.c_str(); *line != 0; line = std::strchr(line, '\n') + 1) {
    char* dash = nullptr;
    const std::uint64_t start = std::strtoull(line, &dash, 16);
    mappings.push_back({start, std::strtoull(dash + 1, nullptr, 16) - start});
  }
  return mappings;
}

std::uint64_t address_prober::mapping_size_at(std::uint64_t address) {
  if (!mappings_) mappings_ = host_mappings();
  const auto found = std::ranges::upper_bound(*mappings_, address, {}, &range::end);
  return found != mappings_->end() && found->holds(address) ? found->size : 0;
}

bool address_prober::is_mapped(std::uint64_t word) {
  if (word < first_high_address || word >> 47 != 0) return false;
  if (++questions_ <= questions_without_map) {
    const page_state state = state_of(word);
    if (state != page_state::untouched) return state == page_state::resident;
  }
  try {
    if (const std::uint64_t size = mapping_size_at(word); size < huge_mapping) return size != 0;
  } catch (const error&) {
    questions_ = 0;  // without /proc, the kernel is asked about every address
    return state_of(word) != page_state::unmapped;
  }
  return state_of(word) == page_state::resident || driver_knows(word);
}

bool address_prober::is_usable(std::uint64_t word) {
  if (!is_mapped(word)) return false;
  const auto [page, is_new] = readable_pages_.try_emplace(word / page_size);
  if (is_new) page->second = is_readable(word);
  return page->second || driver_knows(word);
}

}  // namespace medusa
