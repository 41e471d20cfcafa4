#include "capture/write_log.hpp"

#include <algorithm>
#include <ranges>

namespace medusa {

write_log::owner write_log::owner_of(std::uint64_t address) const {
  const auto by_stage_id = [&](std::uint32_t stage_id) {
    return stage_id == stage_id_ ? owner::stage : owner::earlier;
  };
  if (const std::optional<allocation> holder = process_.memory.find(address)) {
    if (holder->kind() == memory_kind::imported) return owner::earlier;
    if (holder->kind() != memory_kind::reservation) return by_stage_id(holder->stage_id());
    const std::optional<mapping> mapped = process_.mappings.find(address);
    return mapped ? by_stage_id(mapped->stage_id) : owner::earlier;
  }
  if (const auto placed = process_.driver_memory.find(address); placed && placed->addresses.holds(address))
    return placed->kind == driver_memory_kind::imported ? owner::earlier : by_stage_id(placed->stage_id);
  if (const auto global = seen_.global_at(address); global && global->variable.addresses.holds(address))
    return process_.modules.is_first_used_in(*global->module, stage_id_) ? owner::stage : owner::earlier;
  return process_.driver_memory.is_graph_address(address) ? owner::earlier : owner::host;
}

bool write_log::is_stage_memory(std::uint64_t address) const {
  const std::optional<allocation> holder = process_.memory.find(address);
  return holder && holder->kind() != memory_kind::reservation && holder->kind() != memory_kind::imported &&
         holder->stage_id() == stage_id_;
}

bool write_log::is_earlier_device_memory(range addresses) const {
  const std::optional<allocation> holder = process_.memory.find(addresses.address);
  if (!holder || holder->stage_id() == stage_id_) return false;
  if (holder->kind() != memory_kind::reservation) return holder->kind() == memory_kind::device;
  return std::ranges::none_of(process_.mappings.inside(addresses),
                              [&](const mapping& one) { return one.stage_id == stage_id_; });
}

// Whether a restore can copy from this source again. Pinned memory and scratch do not qualify, since the host
// and kernels write them without a hook seeing it.
bool write_log::is_steady_source(range addresses) const {
  return is_earlier_device_memory(addresses) && written_.inside(addresses).empty() &&
         process_.memory.not_scratch(addresses) == std::vector{addresses};
}

void write_log::forget_copies_into(range addresses) {
  clones_.erase(addresses);
  origins_.erase(addresses);
}

// Returns the parts of a copy's target that get bytes of earlier memory, each with its origin.
std::vector<logged_copy> write_log::trace(const logged_copy& copy) const {
  const auto target_of = [&](std::uint64_t source) { return copy.to + (source - copy.from.address); };
  std::vector<logged_copy> parts = origins_.into(copy.from);
  for (logged_copy& part : parts) part.to = target_of(part.to);
  for (const range& untouched : overwritten_.outside(copy.from)) {
    for (const range& part : process_.memory.not_scratch(untouched)) {
      if (owner_of(part.address) == owner::earlier) parts.push_back({part, target_of(part.address)});
    }
  }
  return parts;
}

void write_log::add_row(range written, std::uint64_t source) {
  const logged_copy copy{{source, written.size}, written.address};
  const owner target = owner_of(written.address);
  const std::vector<logged_copy> traced = source != 0 ? trace(copy) : std::vector<logged_copy>();
  forget_copies_into(written);
  for (const logged_copy& part : traced) origins_.add(part);
  if (!is_stage_memory(written.address) && target != owner::host) overwritten_.add(written);

  const bool is_steady = source != 0 && is_steady_source(copy.from);
  if (is_steady && is_earlier_device_memory(written)) {
    written_.remove(written);
    return copies_.push_back(copy);
  }
  if (is_steady) clones_.add(copy);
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
  for (const logged_copy& clone : clones_.all()) {
    if (changed.inside(clone.from).empty() && is_steady_source(clone.from)) kept.push_back(clone);
  }
  return kept;
}

void write_log::add(written_box box) {
  if (box.width == 0) return;
  // A pageable source matters only if the stage has copied earlier memory into it.
  const range first_row{box.source, box.width};
  if (box.source != 0 && owner_of(box.source) == owner::host && origins_.into(first_row).empty())
    box.source = 0;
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
