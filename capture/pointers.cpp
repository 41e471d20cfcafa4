#include "capture/pointers.hpp"

#include <emmintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <bitset>
#include <cstring>
#include <utility>

#include "runtime/driver/address_prober.hpp"

namespace medusa {
namespace {

// With unified addressing, the driver places nothing in the first 4 GiB.
constexpr range mappable{1ULL << 32, (1ULL << 47) - (1ULL << 32)};

std::uint64_t word_at(const std::string& bytes, std::uint64_t offset) {
  std::uint64_t word = 0;
  std::memcpy(&word, &bytes[offset], sizeof word);
  return word;
}

// Returns a bit for each of the 16 offsets from `first`. A bit is clear only if the word at its offset is not
// mappable. In a mappable word the two highest bytes are zero, and the two below them are not both zero.
unsigned may_be_mappable(const std::string& bytes, std::uint64_t first) {
  if (first + 7 + 16 > bytes.size()) return 0xFFFF;
  const auto zeros = [&](int byte) {
    const __m128i loaded = _mm_loadu_si128(reinterpret_cast<const __m128i*>(&bytes[first + byte]));
    return static_cast<unsigned>(_mm_movemask_epi8(_mm_cmpeq_epi8(loaded, _mm_setzero_si128())));
  };
  return zeros(7) & zeros(6) & ~(zeros(5) & zeros(4));
}

// Calls `is_pointer` with the offset of each word of `part` that may be a pointer, and returns where the last
// pointer ends. The end of a pointer and a small number after it can spell another address, so the aligned
// words, which start at `first_aligned`, come first. Other offsets are tried only between the pointers found.
template <typename IsPointer>
std::uint64_t visit_words(const std::string& bytes, range part, std::uint64_t first_aligned,
                          IsPointer is_pointer) {
  std::uint64_t gap = part.address;
  const auto scan_gap = [&](std::uint64_t end) {
    const unsigned unaligned = ~(0x0101U << (first_aligned - gap) % 8);
    for (std::uint64_t block = gap; block + 8 <= end; block += 16) {
      for (unsigned left = may_be_mappable(bytes, block) & unaligned; left != 0; left &= left - 1) {
        const std::uint64_t offset = block + std::countr_zero(left);
        if (offset + 8 > end) return;
        if (offset >= gap && is_pointer(offset)) gap = offset + 8;
      }
    }
  };
  for (std::uint64_t offset = first_aligned; offset + 8 <= part.end(); offset += 8) {
    if (!is_pointer(offset)) continue;
    scan_gap(offset);
    gap = offset + 8;
  }
  scan_gap(part.end());
  return gap;
}

}  // namespace

// Tells from the process's memory map whether a word points at anything. A table of small integers has a word
// that looks like an address every few bytes, and asking the driver about each of millions takes too long.
class pointer_finder::mapped_filter {
 public:
  mapped_filter() : ranges_(host_mappings()) {
    for (const range& one : ranges_) {
      if (one.end() > mappable.end()) break;
      for (std::uint64_t region = one.address >> 32; region <= one.end() >> 32; ++region)
        regions_[region] = true;
    }
  }

  // The word must be mappable. A pointer to the end of a mapping counts.
  [[nodiscard]] bool admits(std::uint64_t word) const {
    if (!regions_[word >> 32]) return false;
    const auto next = std::ranges::upper_bound(ranges_, word, {}, &range::address);
    return next != ranges_.begin() && word <= std::prev(next)->end();
  }

 private:
  std::vector<range> ranges_;
  std::bitset<(mappable.address + mappable.size) / (1ULL << 32) + 1> regions_;  // of 4 GiB each
};

pointer_finder::pointer_finder(process_state& process, observations& seen, stage_tables& tables)
    : process_(process), seen_(seen), tables_(tables) {}

pointer_finder::~pointer_finder() = default;

void pointer_finder::recent_addresses::insert(std::uint64_t address) {
  if (bits_ != most_bits && inserted_ == 1 << (least_bits - 1)) {
    bits_ = most_bits;
    clear();
  }
  ++inserted_;
  places_[place_of(address)] = address;
}

void pointer_finder::recent_addresses::clear() {
  if (std::exchange(inserted_, 0) != 0) std::fill_n(places_.begin(), 1 << bits_, 0);
}

void pointer_finder::refresh() {
  fixed_ = process_.memory.addresses();
  unfiltered_words_ = 0;
  mapped_.reset();
  harmless_.clear();
  used_by_graphs_.clear();
}

std::optional<allocation> pointer_finder::holder(std::uint64_t address) const {
  if (std::optional<allocation> found = process_.memory.find(address)) return found;
  return process_.memory.find(address - 1);  // a pointer to the end of an array
}

void pointer_finder::use(const allocation& buffer, std::uint64_t address, const describer& graph_user) {
  auto found = uses_.find(buffer.serial);
  if (found == uses_.end()) found = uses_.emplace(buffer.serial, buffer_use{buffer}).first;
  if (graph_user && found->second.graph_user.empty()) found->second.graph_user = graph_user();
  if (buffer.kind() == memory_kind::reservation) found->second.addresses.insert(address);
  pointed_at_.push_back(address);
}

std::optional<std::string> pointer_finder::driver_memory_at(std::uint64_t address) {
  if (!mappable.holds(address)) return std::nullopt;
  unsigned type = 0;
  unsigned managed = 0;
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED};
  std::array<void*, 2> values{&type, &managed};
  const CUresult status =
      MEDUSA_TRY(cuPointerGetAttributes, attributes.size(), attributes.data(), values.data(), address);
  if (status != CUDA_ERROR_INVALID_VALUE) check_status("cuPointerGetAttributes", status);
  if (managed != 0) return "managed memory";
  if (type == CU_MEMORYTYPE_HOST) return "host memory that the program registered or the driver placed";
  if (type != 0) return "device memory that the driver placed, such as a memory pool's";
  return std::nullopt;
}

std::optional<std::string> pointer_finder::obtained_memory_at(std::uint64_t address) const {
  const std::optional<driver_allocation> found = process_.driver_memory.find(address);
  // A pointer to the end of a buffer counts at a low address. A pool may give that address to another buffer
  // in a later start, and a kernel would then read that buffer with no fault.
  const bool counts = found && (found->addresses.holds(address) || address < first_high_address);
  if (counts && !found->is_nccls) return describe(found->kind);
  // NCCL takes these from a memory pool, whose addresses may be too low to count otherwise.
  if (process_.communicators.is_window_handle(address)) return "the handle of an NCCL window";
  if (process_.driver_memory.is_graph_address(address)) return "memory that another graph allocates";
  return std::nullopt;
}

// Returns the place of an address in a global, or nothing for a harmless word. `is_pointer` says that the
// address is known to be one, and is not just a word that looks like one.
std::optional<place> pointer_finder::outside_range(std::uint64_t address, bool is_pointer) {
  if (!is_pointer && harmless_.contains(address)) return std::nullopt;
  std::optional<known_global> global = seen_.global_at(address);
  if (!global || !global->variable.addresses.holds(address)) {
    std::optional<std::string> kind = obtained_memory_at(address);
    const bool counts = kind || is_pointer || address >= first_high_address;
    if (!kind) kind = driver_memory_at(address);
    if (kind || global) {
      for (const auto& [module, device] : tables_.modules_in_use()) seen_.search_for_globals(module, device);
      global = seen_.global_at(address);
    }
    if (!global && kind && counts) fail<unsaveable>("it points at {:#x}, in {}", address, *kind);
  }
  if (global) return place{1 + tables_.global(*global), address - global->variable.addresses.address};
  harmless_.insert(address);
  return std::nullopt;
}

bool pointer_finder::examine(std::string& bytes, std::uint64_t offset, std::vector<patch>& patches,
                             const describer& graph_user) {
  const std::uint64_t word = word_at(bytes, offset);
  if (!mappable.holds(word)) return false;
  if (fixed_.holds(word)) {
    if (used_by_graphs_.contains(word)) return true;
    const std::optional<allocation> buffer = holder(word);
    if (!buffer) return false;
    use(*buffer, word, graph_user);
    if (graph_user) used_by_graphs_.insert(word);
    return true;
  }
  const std::optional<place> target = outside_range(word, false);
  if (!target) return false;
  patches.push_back({offset, *target});
  std::memset(&bytes[offset], 0, sizeof word);
  return true;
}

bool pointer_finder::may_be_pointer(std::uint64_t word) {
  if (!mappable.holds(word)) return false;
  if (fixed_.holds(word)) return true;
  if (mapped_) return mapped_->admits(word);
  // Reading the process's memory map pays only after many words have looked like addresses. The map may have
  // a line for each 2 MiB of device memory, so a larger process waits for more words.
  ++unfiltered_words_;
  if (unfiltered_words_ % 512 == 0 && unfiltered_words_ > process_.memory.held() >> 21)
    mapped_ = std::make_unique<mapped_filter>();
  return true;
}

std::vector<patch> pointer_finder::scan_value(std::string& bytes) {
  std::vector<patch> patches;
  visit_words(bytes, {0, bytes.size()}, 0, [&](std::uint64_t offset) {
    return may_be_pointer(word_at(bytes, offset)) && examine(bytes, offset, patches, {});
  });
  return patches;
}

std::vector<patch> pointer_finder::scan_arguments(std::string& bytes, const std::vector<parameter>& layout,
                                                  const describer& graph_user) {
  std::vector<patch> patches;
  const auto scan_part = [&](range part) {
    visit_words(bytes, part, round_up(part.address, 8), [&](std::uint64_t offset) {
      const std::uint64_t word = word_at(bytes, offset);
      return mappable.holds(word) && !harmless_.contains(word) && examine(bytes, offset, patches, graph_user);
    });
  };
  if (layout.empty()) scan_part({0, bytes.size()});
  for (const auto [offset, size] : layout) {
    if (size >= 8 && offset < bytes.size())
      scan_part({offset, std::min<std::uint64_t>(size, bytes.size() - offset)});
  }
  return patches;
}

scanned_contents pointer_finder::scan_contents(std::string& bytes, range part, std::uint64_t address) {
  scanned_contents found;
  const std::uint64_t first_aligned = part.address + (round_up(address, 8) - address);
  const auto look_closer = [&](std::uint64_t offset) {
    if ((offset - first_aligned) % 8 == 0) return examine(bytes, offset, found.patches, {});
    try {
      const std::uint64_t word = word_at(bytes, offset);
      if (const auto buffer = fixed_.holds(word) ? holder(word) : std::nullopt; buffer && !buffer->repeats)
        fail<unsaveable>("it points into {}, which was allocated before medusa_set_ranks",
                         describe(buffer->record));
      return examine(bytes, offset, found.patches, {});
    } catch (const unsaveable& failure) {
      if (found.objection.empty()) found.objection = failure.what();
      return true;
    }
  };
  const std::uint64_t end = visit_words(bytes, part, first_aligned, [&](std::uint64_t offset) {
    return may_be_pointer(word_at(bytes, offset)) && look_closer(offset);
  });
  found.undecided = std::min<std::uint64_t>(7, part.end() - end);
  return found;
}

place pointer_finder::resolve(std::uint64_t address, const describer& graph_user) {
  if (fixed_.holds(address)) {
    const std::optional<allocation> buffer = process_.memory.find(address);
    if (!buffer) fail<unsaveable>("it points at {:#x}, which has been freed", address);
    use(*buffer, address, graph_user);
    return {0, address};
  }
  if (const std::optional<place> target = outside_range(address, true)) return *target;
  fail<unsaveable>("it points at {:#x}, in pageable host memory; allocate that with cuMemHostAlloc", address);
}

std::optional<std::uint32_t> pointer_finder::device_at(std::uint64_t address) const {
  if (const std::optional<allocation> buffer = process_.memory.find(address)) {
    if (buffer->kind() == memory_kind::pinned) return std::nullopt;
    return buffer->kind() == memory_kind::reservation ? process_.device_of(address) : buffer->device;
  }
  const std::optional<known_global> global = seen_.global_at(address);
  return global ? std::optional(global->device) : std::nullopt;
}

bool pointer_finder::is_freed(std::uint64_t address) const {
  return fixed_.holds(address) && !used_by_graphs_.contains(address) && !holder(address);
}

}  // namespace medusa
