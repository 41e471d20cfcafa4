#include "evidence/survey.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "support/text.hpp"

namespace medusa {
namespace {

template <typename... Parts>
std::uint64_t id_of(fmt::format_string<Parts...> format, Parts&&... parts) {
  return digest_of(fmt::format(format, std::forward<Parts>(parts)...)).low;
}

// Returns the id of memory whose address differs between starts. Medusa places memory from before
// medusa_set_ranks while it records, and the driver may place it in a restore, so both kinds get such ids.
std::uint64_t id_of_moving(driver_memory_kind kind, std::uint32_t stage_id, std::uint64_t size,
                           std::uint32_t slot) {
  return id_of("moving {} {} {} {}", static_cast<int>(kind), stage_id, size, slot);
}

// `sorted` holds holders or parts that do not overlap.
template <typename Memory>
auto first_ending_after(const std::vector<Memory>& sorted, std::uint64_t address) {
  return std::ranges::upper_bound(sorted, address, {}, [](const Memory& one) { return one.addresses.end(); });
}

std::string describe(const holder& one) {
  if (one.global != nullptr) return "global " + in_quotes(one.global->variable.name);
  if (one.buffer != nullptr) return describe(one.buffer->record);
  return fmt::format("{} ({} at {:#x})", describe(one.placed->kind), count_text(one.addresses.size, "byte"),
                     one.addresses.address);
}

// Buffers of one size that several threads allocated may have swapped places between two starts.
std::set<size_class> racing_groups(const std::vector<allocation>& buffers) {
  std::map<size_class, std::thread::id> first_thread;
  std::set<size_class> racing;
  for (const allocation& one : buffers) {
    const size_class& group = one.record.key.group;
    if (first_thread.try_emplace(group, one.thread).first->second != one.thread) racing.insert(group);
  }
  return racing;
}

// Finds the name of each address. An allocator of the program's may have cut many named buffers from one
// allocation, and names may overlap.
class name_index {
 public:
  explicit name_index(const std::map<std::string, range>& names) {
    for (const auto& [name, addresses] : names) sorted_.push_back({name, addresses});
    std::ranges::sort(sorted_, {},
                      [](const named_buffer& one) { return std::tie(one.addresses.address, one.name); });
  }

  // Returns the start of `rest` that has one name or none. Each call must begin at or after the last.
  [[nodiscard]] std::pair<range, const named_buffer*> first_run(range rest) {
    while (next_ < sorted_.size() && sorted_[next_].addresses.end() <= rest.address) ++next_;
    if (next_ == sorted_.size()) return {rest, nullptr};
    const named_buffer& named = sorted_[next_];
    const bool has_name = named.addresses.address <= rest.address;
    const std::uint64_t end =
        std::min(rest.end(), has_name ? named.addresses.end() : named.addresses.address);
    return {{rest.address, end - rest.address}, has_name ? &named : nullptr};
  }

 private:
  std::vector<named_buffer> sorted_;
  std::size_t next_ = 0;
};

std::string describe(const holder& owner, range run, const named_buffer* named) {
  if (named != nullptr && owner.global == nullptr) {
    return fmt::format("buffer {} ({} at {:#x})", in_quotes(named->name),
                       count_text(named->addresses.size, "byte"), named->addresses.address);
  }
  if (run == owner.addresses) return describe(owner);
  return fmt::format("the part ({} at {:#x}) of {}", count_text(run.size, "byte"), run.address,
                     describe(owner));
}

}  // namespace

memory_survey::memory_survey(process_state& process, global_catalog& globals)
    : process_(process),
      fixed_(process.memory.addresses()),
      buffers_(process.memory.all()),
      placed_(process.driver_memory.all()),
      globals_(globals.current()) {
  for (const allocation& one : buffers_) add_buffer(one);
  for (const driver_allocation& one : placed_) add_placed(one);
  for (const listed_global& one : globals_) {
    const range addresses = one.variable.addresses;
    globals_by_module_[one.module].push_back(addresses);
    holders_.push_back({.id = id_of("global {} {} {} {}", one.record->image.hex(), one.record->copy,
                                    one.device, one.variable.name),
                        .addresses = addresses,
                        .stage_id = one.module->stage_id,
                        .parts = {{addresses, one.device}},
                        .global = &one});
  }
  std::ranges::sort(holders_, {}, [](const holder& one) { return one.addresses.address; });
  for (const holder& one : holders_) by_id_.emplace(one.id, &one);
}

std::vector<memory_part> memory_survey::mapped_parts(const allocation& reservation) const {
  std::vector<memory_part> parts;
  for (const mapping& mapped : process_.mappings.inside(reservation.addresses())) {
    std::uint32_t device = 0;
    try {
      device = process_.device_of(mapped.addresses.address);
    } catch (const error&) {
      continue;  // it is a multicast mapping, or the program has given none of its GPUs access
    }
    if (parts.empty() || parts.back().addresses.end() != mapped.addresses.address ||
        parts.back().device != device)
      parts.push_back({{mapped.addresses.address, 0}, device, true});
    parts.back().addresses.size += mapped.addresses.size;
    parts.back().mapped_until = mapped.addresses.end();
  }
  return parts;
}

void memory_survey::add_buffer(const allocation& one) {
  const auto& [group, slot] = one.record.key;
  const bool is_pinned = one.kind() == memory_kind::pinned;
  holder made{.id = id_of("buffer {} {} {} {} {}", static_cast<int>(group.kind), group.stage_id, group.device,
                          group.size, slot),
              .addresses = one.addresses(),
              .stage_id = one.stage_id(),
              .buffer = &one};
  if (one.kind() == memory_kind::reservation) {
    made.parts = mapped_parts(one);
  } else if (one.kind() != memory_kind::imported) {
    // Small device buffers share a granule, which is mapped whole.
    const std::uint64_t granule = is_pinned ? 1 : process_.devices.at(one.device).granule;
    made.parts = {{made.addresses, one.device, !is_pinned, round_up(made.addresses.end(), granule)}};
    if (!one.repeats) {
      made.id = id_of_moving(is_pinned ? driver_memory_kind::pinned : driver_memory_kind::device,
                             group.stage_id, group.size, slot);
    }
  }
  holders_.push_back(std::move(made));
}

void memory_survey::add_placed(const driver_allocation& one) {
  using enum driver_memory_kind;
  if (one.is_nccls || fixed_.holds(one.addresses.address)) return;
  holder made{.id = id_of_moving(one.kind, one.stage_id, one.addresses.size, one.slot),
              .addresses = one.addresses,
              .stage_id = one.stage_id,
              .placed = &one};
  // Another process may own what was mapped or imported, and a multicast mapping may not be read at all.
  const std::optional<std::uint32_t> owner = process_.devices.known_context(one.context);
  if (owner && one.kind != mapped && one.kind != imported)
    made.parts = {{one.addresses, *owner, one.kind == device || one.kind == pool}};
  holders_.push_back(std::move(made));
}

const holder* memory_survey::at(std::uint64_t address) const {
  const auto next = std::ranges::upper_bound(holders_, address, {},
                                             [](const holder& one) { return one.addresses.address; });
  return next != holders_.begin() && next[-1].addresses.holds(address) ? &next[-1] : nullptr;
}

std::optional<located_span> memory_survey::locate(const memory_span& span) const {
  const auto found = by_id_.find(span.holder);
  if (found == by_id_.end()) return std::nullopt;
  const holder& owner = *found->second;
  const range wanted{owner.addresses.address + span.offset, span.size};
  const auto part = first_ending_after(owner.parts, wanted.address);
  if (part == owner.parts.end() || !part->addresses.holds(wanted)) return std::nullopt;
  return located_span{&owner, part->narrowed_to(wanted)};
}

std::vector<located_span> memory_survey::inside(range addresses) const {
  std::vector<located_span> found;
  for (auto owner = first_ending_after(holders_, addresses.address);
       owner != holders_.end() && owner->addresses.address < addresses.end(); ++owner) {
    for (auto part = first_ending_after(owner->parts, addresses.address);
         part != owner->parts.end() && part->addresses.address < addresses.end(); ++part) {
      const std::uint64_t start = std::max(addresses.address, part->addresses.address);
      const std::uint64_t end = std::min(addresses.end(), part->addresses.end());
      found.push_back({&*owner, part->narrowed_to({start, end - start})});
    }
  }
  return found;
}

std::vector<range> memory_survey::globals_of(const module_pointer& module) const {
  const auto found = globals_by_module_.find(module);
  return found == globals_by_module_.end() ? std::vector<range>() : found->second;
}

std::vector<area_seen> memory_survey::areas() const {
  const std::set<size_class> racing = racing_groups(buffers_);
  const range_set& weights = process_.declared.weights;
  name_index names(process_.declared.buffers.all());
  std::vector<area_seen> areas;
  const auto add_runs = [&](const holder& owner, range rest) {
    while (rest.size != 0) {
      const auto [run, named] = names.first_run(rest);
      rest = {run.end(), rest.size - run.size};
      const bool may_swap =
          named == nullptr && owner.buffer != nullptr && racing.contains(owner.buffer->record.key.group);
      const auto add = [&, named = named](range part, area_kind kind) {
        areas.push_back({owner.span_of(part), owner.global != nullptr ? area_kind::global : kind,
                         describe(owner, part, named), owner.addresses.address, owner.stage_id, false,
                         may_swap});
      };
      for (const range& part : weights.inside(run)) add(part, area_kind::weights);
      for (const range& part : weights.outside(run)) add(part, area_kind::buffer);
    }
  };
  for (const holder& owner : holders_) {
    for (const memory_part& part : owner.parts) {
      for (const range& kept : process_.memory.not_scratch(part.addresses)) add_runs(owner, kept);
    }
  }
  return areas;
}

std::optional<std::uint64_t> memory_survey::portable_form(std::uint64_t word) const {
  if (word >> 32 == 0 || word >> 47 != 0) return std::nullopt;
  const holder* target = at(word);
  if (target == nullptr) target = at(word - 1);  // a pointer to the end of an array
  if (target != nullptr) return target->id + (word - target->addresses.address);
  return !fixed_.holds(word) && prober_.is_mapped(word) ? std::optional(UINT64_MAX) : std::nullopt;
}

bool memory_survey::make_portable(std::string& bytes, std::uint64_t address) const {
  bool has_pointer = false;
  std::uint64_t word = 0;
  for (std::size_t offset = round_up(address, 8) - address; offset + 8 <= bytes.size(); offset += 8) {
    std::memcpy(&word, &bytes[offset], sizeof word);
    const std::optional<std::uint64_t> portable = portable_form(word);
    if (!portable) continue;
    std::memcpy(&bytes[offset], &*portable, sizeof word);
    has_pointer = true;
  }
  return has_pointer;
}

std::uint64_t total_bytes(const std::vector<area_seen>& areas) {
  std::uint64_t total = 0;
  for (const area_seen& area : areas) total += area.span.size;
  return total;
}

}  // namespace medusa
