#include "capture/contents.hpp"

#include "support/text.hpp"

namespace medusa {
namespace {

constexpr std::uint64_t most_saved_bytes = 4ULL << 30;
// A restore keeps a copy of what it overwrites, in case of a miss.
constexpr std::uint64_t most_earlier_bytes = 256ULL << 20;
// A piece takes one more row while it holds no more than this, and no row is longer.
constexpr std::uint64_t step_bytes = limits::piece_bytes / 2;
constexpr std::size_t most_regions = 100'000;  // in a piece
constexpr std::uint64_t batch_bytes = 1 << 20;

std::string cannot_be_saved(range addresses, std::string_view reason) {
  return fmt::format("what it leaves in the {} at {:#x} cannot be saved: {}",
                     count_text(addresses.size, "byte"), addresses.address, reason);
}

}  // namespace

void contents_saver::save(const std::vector<row_to_save>& rows, bool earlier) {
  batch waiting;
  for (const auto& [row, start] : rows) {
    for (const range& fresh : done_.outside(row.addresses)) {
      count(fresh.size, earlier);
      saved_.add(fresh);
      for (std::uint64_t address = fresh.address; address < fresh.end();) {
        const range part{address, std::min(fresh.end(), round_up(address + 1, step_bytes)) - address};
        waiting.rows.push_back({part, row.device, row.holder});
        waiting.origins.push_back({{start.global, start.address + (address - row.addresses.address)}, fresh});
        waiting.bytes += part.size;
        if (waiting.bytes >= batch_bytes) save_batch(std::exchange(waiting, {}), earlier);
        address = part.end();
      }
    }
    done_.add(row.addresses);
  }
  save_batch(waiting, earlier);
}

void contents_saver::count_earlier(std::uint64_t bytes) {
  earlier_bytes_ += bytes;
  if (earlier_bytes_ > most_earlier_bytes) {
    fail<unsaveable>(
        "it writes more than {} of earlier buffers; do that before the stage, or use medusa_mark_scratch",
        size_text(most_earlier_bytes));
  }
}

void contents_saver::count(std::uint64_t bytes, bool earlier) {
  if (earlier) count_earlier(bytes);
  saved_bytes_ += bytes;
  if (saved_bytes_ > most_saved_bytes) {
    fail<unsaveable>("it leaves more than {} of contents; use medusa_mark_scratch on what needs no saving",
                     size_text(most_saved_bytes));
  }
}

void contents_saver::save_batch(const batch& waiting, bool earlier) {
  const std::string bytes = read_rows(devices_, waiting.rows);
  std::string_view rest = bytes;
  for (std::size_t i = 0; i < waiting.rows.size(); ++i) {
    const range addresses = waiting.rows[i].addresses;
    append(addresses, waiting.origins[i], rest.substr(0, addresses.size), earlier);
    rest.remove_prefix(addresses.size);
  }
}

void contents_saver::append(range addresses, const batch::origin& origin, std::string_view bytes,
                            bool earlier) {
  if (piece_.earlier != earlier || undecided_.end() != addresses.address) undecided_ = {addresses.address, 0};
  if (piece_.earlier != earlier || piece_bytes_.size() > step_bytes || piece_.regions.size() == most_regions)
    begin_next_piece();
  piece_.earlier = earlier;
  piece_.regions.push_back({origin.start, addresses.size});
  const range unscanned{piece_bytes_.size() - undecided_.size, undecided_.size + addresses.size};
  piece_bytes_ += bytes;
  try {
    const scanned_contents found = pointers_.scan_contents(piece_bytes_, unscanned, undecided_.address);
    piece_.patches.insert(piece_.patches.end(), found.patches.begin(), found.patches.end());
    undecided_ = {addresses.end() - found.undecided, found.undecided};
    if (!found.objection.empty()) object_(cannot_be_saved(origin.uncut, found.objection));
  } catch (const unsaveable& failure) {
    throw unsaveable(cannot_be_saved(origin.uncut, failure.what()));
  }
}

// A patch must lie within one piece. So the last bytes, which may begin a pointer, move to the next piece.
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
