#include "capture/write_log.hpp"

#include <algorithm>

#include "capture/observations.hpp"

namespace medusa {

bool write_log::is_stage_memory(std::uint64_t address) const {
  const std::optional<allocation> holder = process_.memory.find(address);
  return holder && holder->kind() != memory_kind::reservation && holder->kind() != memory_kind::imported &&
         holder->scope() == scope_;
}

bool write_log::can_replay(const logged_copy& copy) const {
  const auto is_earlier_device_memory = [&](std::uint64_t address) {
    const std::optional<allocation> holder = process_.memory.find(address);
    if (!holder || holder->scope() == scope_) return false;
    if (holder->kind() != memory_kind::reservation) return holder->kind() == memory_kind::device;
    const std::vector<mapping> mapped = process_.mappings.inside({address, copy.from.size});
    return std::ranges::none_of(mapped, [&](const mapping& one) { return one.scope == scope_; });
  };
  // The host writes pinned memory unseen, and kernels write scratch.
  return is_earlier_device_memory(copy.from.address) && !is_stage_memory(copy.to) &&
         written_.inside(copy.from).empty() &&
         process_.memory.not_scratch(copy.from) == std::vector{copy.from} &&
         is_earlier_device_memory(copy.to);
}

void write_log::add_row(range written, std::uint64_t source) {
  const logged_copy copy{{source, written.size}, written.address};
  if (source == 0 || !can_replay(copy)) return written_.add(written);
  written_.remove(written);
  copies_.push_back(copy);
}

void write_log::add(const written_box& box) {
  if (box.width == 0 || is_stage_memory(box.address)) return;
  const bool rows_touch =
      box.height == 1 || (box.pitch == box.width && (box.source == 0 || box.source_pitch == box.width));
  const std::uint64_t rows = rows_touch ? 1 : box.height;
  const std::uint64_t width = rows_touch ? box.width * box.height : box.width;
  constexpr std::uint64_t most_rows = 1'000'000;
  rows_ += box.depth * rows;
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
