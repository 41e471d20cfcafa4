#include "capture/contents.hpp"

#include "support/text.hpp"

namespace medusa {
namespace {

constexpr std::uint64_t most_saved_bytes = 4ULL << 30;
// A restore keeps a copy of what it overwrites, in case of a miss.
constexpr std::uint64_t most_earlier_bytes = 256ULL << 20;

std::string cannot_be_saved(range addresses, std::string_view reason) {
  return fmt::format("what it leaves in the {} at {:#x} cannot be saved: {}",
                     count_text(addresses.size, "byte"), addresses.address, reason);
}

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
    if (piece_.earlier != earlier || undecided_.end() != address) undecided_ = {address, 0};
    if (piece_.earlier != earlier || piece_bytes_.size() > step || piece_.regions.size() == most_regions)
      begin_next_piece();
    piece_.earlier = earlier;
    piece_.regions.push_back({{start.global, start.address + (address - addresses.address)}, part.size});
    const range unscanned{piece_bytes_.size() - undecided_.size, undecided_.size + part.size};
    piece_bytes_ += devices_.read(device, part);
    try {
      const scanned_contents found = pointers_.scan_contents(piece_bytes_, unscanned, undecided_.address);
      piece_.patches.insert(piece_.patches.end(), found.patches.begin(), found.patches.end());
      undecided_ = {part.end() - found.undecided, found.undecided};
      if (!found.objection.empty()) object_(cannot_be_saved(addresses, found.objection));
    } catch (const unsaveable& failure) {
      throw unsaveable(cannot_be_saved(addresses, failure.what()));
    }
    address = part.end();
  }
  saved_.add(addresses);
}

// A patch lies within one piece, so the bytes that may begin a pointer move on to the next.
void contents_saver::begin_next_piece() {
  std::vector<region> moved;
  for (std::uint64_t left = undecided_.size; left != 0;) {
    region& last = piece_.regions.back();
    const std::uint64_t size = std::min(left, last.size);
    last.size -= size;
    left -= size;
    moved.insert(moved.begin(), {{last.start.global, last.start.address + last.size}, size});
    if (last.size == 0) piece_.regions.pop_back();
  }
  const std::string bytes = piece_bytes_.substr(piece_bytes_.size() - undecided_.size);
  piece_bytes_.resize(piece_bytes_.size() - undecided_.size);
  const range undecided = undecided_;
  flush();
  undecided_ = undecided;
  piece_.regions = std::move(moved);
  piece_bytes_ += bytes;
}

void contents_saver::flush() {
  if (piece_.regions.empty()) return;
  piece_.bytes = chunks_.put(piece_bytes_);
  record_.contents.push_back(std::exchange(piece_, {}));
  piece_bytes_.clear();
  undecided_ = {};
}

}  // namespace medusa
