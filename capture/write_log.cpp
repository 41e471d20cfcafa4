#include "capture/write_log.hpp"

#include <algorithm>
#include <ranges>

#include "capture/observations.hpp"

namespace medusa {

bool write_log::is_stage_memory(std::uint64_t address) const {
  const std::optional<allocation> holder = process_.memory.find(address);
  return holder && holder->kind() != memory_kind::reservation && holder->kind() != memory_kind::imported &&
         holder->scope() == scope_;
}

bool write_log::is_earlier_device_memory(range addresses) const {
  const std::optional<allocation> holder = process_.memory.find(addresses.address);
  if (!holder || holder->scope() == scope_) return false;
  if (holder->kind() != memory_kind::reservation) return holder->kind() == memory_kind::device;
  return std::ranges::none_of(process_.mappings.inside(addresses),
                              [&](const mapping& one) { return one.scope == scope_; });
}

// The host writes pinned memory unseen, and kernels write scratch.
bool write_log::is_steady_source(range addresses) const {
  return is_earlier_device_memory(addresses) && written_.inside(addresses).empty() &&
         process_.memory.not_scratch(addresses) == std::vector{addresses};
}

void write_log::forget_clones_in(range addresses) {
  for (auto next = clones_.upper_bound(addresses.address);
       next != clones_.end() && next->second.to < addresses.end();
       next = clones_.upper_bound(addresses.address)) {
    const auto [end, clone] = *next;
    clones_.erase(next);
    if (clone.to < addresses.address)
      clones_[addresses.address] = {{clone.from.address, addresses.address - clone.to}, clone.to};
    if (end > addresses.end())
      clones_[end] = {{clone.from.address + (addresses.end() - clone.to), end - addresses.end()},
                      addresses.end()};
  }
}

void write_log::add_row(range written, std::uint64_t source) {
  forget_clones_in(written);
  const logged_copy copy{{source, written.size}, written.address};
  const bool is_steady = source != 0 && is_steady_source(copy.from);
  if (is_steady && is_earlier_device_memory(written)) {
    written_.remove(written);
    return copies_.push_back(copy);
  }
  if (is_steady) clones_[written.end()] = copy;
  if (!is_stage_memory(written.address)) written_.add(written);
}

std::vector<logged_copy> write_log::copies() const {
  std::vector<logged_copy> kept;
  range_set read_later;
  for (const logged_copy& copy : std::views::reverse(copies_)) {
    const range target{copy.to, copy.from.size};
    if (process_.memory.not_scratch(target).empty() && read_later.inside(target).empty()) continue;
    kept.push_back(copy);
    read_later.add(copy.from);
  }
  std::ranges::reverse(kept);
  return kept;
}

std::vector<logged_copy> write_log::clones() const {
  range_set changed = written_;
  for (const logged_copy& copy : copies_) changed.add({copy.to, copy.from.size});
  std::vector<logged_copy> kept;
  for (const auto& [end, clone] : clones_) {
    if (changed.inside(clone.from).empty() && is_steady_source(clone.from)) kept.push_back(clone);
  }
  return kept;
}

void write_log::add(const written_box& box) {
  if (box.width == 0) return;
  const bool rows_touch =
      box.height == 1 || (box.pitch == box.width && (box.source == 0 || box.source_pitch == box.width));
  const std::uint64_t rows = rows_touch ? 1 : box.height;
  const std::uint64_t width = rows_touch ? box.width * box.height : box.width;
  constexpr std::uint64_t most_rows = 1'000'000;
  if (!is_stage_memory(box.address)) rows_ += box.depth * rows;
  if (rows_ > most_rows)
    fail<unsaveable>("it writes more than {} separate rows of earlier buffers", most_rows);
  for (std::uint64_t z = 0; z < box.depth; ++z) {
    for (std::uint64_t y = 0; y < rows; ++y) {
      const std::uint64_t source =
          box.source == 0 ? 0 : box.source + z * box.source_slice_pitch + y * box.source_pitch;
      add_row({box.address + z * box.slice_pitch + y * box.pitch, width}, source);
    }
  }
}

}  // namespace medusa
