#include "capture/contents.hpp"

#include "support/text.hpp"

namespace medusa {
namespace {

constexpr std::uint64_t most_saved_bytes = 4ULL << 30;
// A restore keeps a copy of what it overwrites, in case of a miss.
constexpr std::uint64_t most_earlier_bytes = 256ULL << 20;

}  // namespace

void contents_saver::save(range addresses, place start, std::uint32_t device, bool earlier) {
  for (const range& part : done_.outside(addresses))
    save_all(part, {start.global, start.address + (part.address - addresses.address)}, device, earlier);
  done_.add(addresses);
}

void contents_saver::count_earlier(std::uint64_t bytes) {
  earlier_bytes_ += bytes;
  if (earlier_bytes_ > most_earlier_bytes) {
    fail<unsaveable>(
        "it writes more than {} of earlier buffers; do that before the stage, or use medusa_mark_scratch",
        size_text(most_earlier_bytes));
  }
}

void contents_saver::save_all(range addresses, place start, std::uint32_t device, bool earlier) {
  if (earlier) count_earlier(addresses.size);
  saved_bytes_ += addresses.size;
  if (saved_bytes_ > most_saved_bytes) {
    fail<unsaveable>("it leaves more than {} of contents; use medusa_mark_scratch on what needs no saving",
                     size_text(most_saved_bytes));
  }
  constexpr std::uint64_t step = limits::piece_bytes / 2;
  constexpr std::size_t most_regions = 100'000;
  for (std::uint64_t address = addresses.address; address < addresses.end();) {
    const range part{address, std::min(addresses.end(), round_up(address + 1, step)) - address};
    if (piece_.earlier != earlier || piece_bytes_.size() > step || piece_.regions.size() == most_regions)
      flush();
    piece_.earlier = earlier;
    piece_.regions.push_back({{start.global, start.address + (address - addresses.address)}, part.size});
    const std::uint64_t offset = piece_bytes_.size();
    piece_bytes_ += devices_.read(device, part);
    const std::uint64_t skipped = std::min(round_up(address, 8) - address, part.size);
    try {
      for (const patch& one : pointers_.scan_aligned(piece_bytes_, {offset + skipped, part.size - skipped}))
        piece_.patches.push_back(one);
    } catch (const unsaveable& failure) {
      fail<unsaveable>("what it leaves in the {} at {:#x} cannot be saved: {}",
                       count_text(addresses.size, "byte"), addresses.address, failure.what());
    }
    address = part.end();
  }
}

void contents_saver::flush() {
  if (piece_.regions.empty()) return;
  piece_.bytes = chunks_.put(piece_bytes_);
  record_.contents.push_back(std::exchange(piece_, {}));
  piece_bytes_.clear();
}

}  // namespace medusa
