#include "capture/pointers.hpp"

#include <emmintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

namespace medusa {
namespace {

// With unified addressing, the driver places nothing in the first 4 GiB.
constexpr range mappable{1ULL << 32, (1ULL << 47) - (1ULL << 32)};

std::uint64_t word_at(const std::string& bytes, std::uint64_t offset) {
  std::uint64_t word = 0;
  std::memcpy(&word, &bytes[offset], sizeof word);
  return word;
}

// A bit for each of the 16 offsets from `first`, which is clear only if the word there is not mappable: of
// its upper bytes, two must be zero and the two below them may not both be.
unsigned may_be_mappable(const std::string& bytes, std::uint64_t first) {
  if (first + 7 + 16 > bytes.size()) return 0xFFFF;
  const auto zeros = [&](int byte) {
    const __m128i loaded = _mm_loadu_si128(reinterpret_cast<const __m128i*>(&bytes[first + byte]));
    return static_cast<unsigned>(_mm_movemask_epi8(_mm_cmpeq_epi8(loaded, _mm_setzero_si128())));
  };
  return zeros(7) & zeros(6) & ~(zeros(5) & zeros(4));
}

}  // namespace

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
  memory_ = process_.memory.snapshot();
  harmless_.clear();
  used_by_graphs_.clear();
}

const allocation* pointer_finder::holder(std::uint64_t address) const {
  const allocation* found = memory_->at(address);
  return found != nullptr ? found : memory_->at(address - 1);  // a pointer to the end of an array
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

std::optional<place> pointer_finder::outside_range(std::uint64_t address) {
  if (harmless_.contains(address)) return std::nullopt;
  std::optional<known_global> global = seen_.global_at(address);
  if (!global || !global->variable.addresses.holds(address)) {
    const std::optional<std::string> kind = driver_memory_at(address);
    if (!kind && !global) {
      harmless_.insert(address);
      return std::nullopt;
    }
    for (const auto& [module, device] : tables_.modules_in_use()) seen_.search_for_globals(module, device);
    global = seen_.global_at(address);
    if (!global) fail<unsaveable>("it points at {:#x}, in {}", address, *kind);
  }
  return place{1 + tables_.global(*global), address - global->variable.addresses.address};
}

bool pointer_finder::examine(std::string& bytes, std::uint64_t offset, std::vector<patch>& patches,
                             const describer& graph_user) {
  const std::uint64_t word = word_at(bytes, offset);
  if (!mappable.holds(word)) return false;
  if (fixed_.holds(word)) {
    if (used_by_graphs_.contains(word)) return true;
    const allocation* buffer = holder(word);
    if (buffer == nullptr) return false;
    use(*buffer, word, graph_user);
    if (graph_user) used_by_graphs_.insert(word);
    return true;
  }
  const std::optional<place> target = outside_range(word);
  if (!target) return false;
  patches.push_back({offset, *target});
  std::memset(&bytes[offset], 0, sizeof word);
  return true;
}

std::vector<patch> pointer_finder::scan_aligned(std::string& bytes, range part) {
  std::vector<patch> patches;
  // Two small integers look like an address, and asking the driver about each of millions takes too long.
  const std::vector<range> mapped = part.size > 64 << 10 ? mapped_ranges().all() : std::vector{mappable};
  for (std::uint64_t offset = part.address; offset + 8 <= part.end(); offset += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[offset], sizeof word);
    if (!mappable.holds(word)) continue;
    const auto next = std::ranges::upper_bound(mapped, word, {}, &range::address);
    if (fixed_.holds(word) || (next != mapped.begin() && word <= std::prev(next)->end()))
      examine(bytes, offset, patches, {});
  }
  return patches;
}

// The end of a pointer and a small number after it can spell another address, so aligned words come
// first, and other offsets are tried only between the pointers found.
std::vector<patch> pointer_finder::scan(std::string& bytes, const describer& graph_user) {
  std::vector<patch> patches;
  // Few words need a closer look, and there is one at every byte.
  const auto is_pointer = [&](std::uint64_t offset) {
    const std::uint64_t word = word_at(bytes, offset);
    return mappable.holds(word) && !harmless_.contains(word) && examine(bytes, offset, patches, graph_user);
  };
  std::uint64_t gap = 0;
  const auto scan_gap = [&](std::uint64_t end) {
    constexpr unsigned unaligned = 0xFEFE;  // a gap starts at a whole word
    for (std::uint64_t block = gap; block + 8 < end; block += 16) {
      for (unsigned left = may_be_mappable(bytes, block) & unaligned; left != 0; left &= left - 1) {
        const std::uint64_t offset = block + std::countr_zero(left);
        if (offset + 8 > end) return;
        if (offset >= gap && is_pointer(offset)) gap = offset + 8;
      }
    }
  };
  for (std::uint64_t offset = 0; offset + 8 <= bytes.size(); offset += 8) {
    if (!is_pointer(offset)) continue;
    scan_gap(offset);
    gap = offset + 8;
  }
  scan_gap(bytes.size());
  return patches;
}

place pointer_finder::resolve(std::uint64_t address, const describer& graph_user) {
  if (fixed_.holds(address)) {
    const allocation* buffer = memory_->at(address);
    if (buffer == nullptr) fail<unsaveable>("it points at {:#x}, which has been freed", address);
    use(*buffer, address, graph_user);
    return {0, address};
  }
  if (const std::optional<place> target = outside_range(address)) return *target;
  fail<unsaveable>("it points at {:#x}, in pageable host memory; allocate that with cuMemHostAlloc", address);
}

std::optional<std::uint32_t> pointer_finder::device_at(std::uint64_t address) const {
  if (const allocation* buffer = memory_->at(address)) {
    if (buffer->kind() == memory_kind::pinned) return std::nullopt;
    return buffer->kind() == memory_kind::reservation ? process_.device_of(address) : buffer->device;
  }
  const std::optional<known_global> global = seen_.global_at(address);
  return global ? std::optional(global->device) : std::nullopt;
}

bool pointer_finder::is_freed(std::uint64_t address) const {
  return fixed_.holds(address) && holder(address) == nullptr;
}

}  // namespace medusa
