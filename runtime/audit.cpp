#include "runtime/audit.hpp"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "support/text.hpp"

namespace medusa {
namespace {

constexpr std::uint64_t stage_budget = 256 << 20;
constexpr std::uint32_t stages_audited = 16;  // and then those whose number is a power of two

// Pointers to the host's or the driver's memory differ in every start, and say nothing.
digest add_piece(const digest& so_far, std::string bytes, std::uint64_t address) {
  constexpr range placed_at_random{0x550000000000, 0x800000000000 - 0x550000000000};
  for (std::size_t offset = round_up(address, 8) - address; offset + 8 <= bytes.size(); offset += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[offset], sizeof word);
    if (placed_at_random.holds(word)) std::memset(&bytes[offset], 0, sizeof word);
  }
  return chain(so_far, bytes);
}

// An allocator of the program's may have cut many named buffers from one allocation. What has no name is
// under the empty one. `names` are in the order of their addresses, and may overlap.
std::map<std::string_view, std::vector<range>> by_name(const std::vector<range>& parts,
                                                       const std::vector<named_buffer>& names) {
  std::map<std::string_view, std::vector<range>> groups;
  auto named = names.begin();
  for (const range& part : parts) {
    for (std::uint64_t start = part.address; start < part.end();) {
      while (named != names.end() && named->addresses.end() <= start) ++named;
      const std::uint64_t next_name = named != names.end() ? named->addresses.address : part.end();
      const bool has_name = next_name <= start;
      const std::uint64_t end = std::min(part.end(), has_name ? named->addresses.end() : next_name);
      groups[has_name ? std::string_view(named->name) : ""].push_back({start, end - start});
      start = end;
    }
  }
  return groups;
}

}  // namespace

void contents_audit::watch_globals(const module_pointer& module, std::uint32_t device) {
  if (modules_.contains({module, device})) return;
  const module_record record = process_.modules.describe(module);
  modules_[{module, device}] = {fmt::format("{} {} {}", record.image.hex(), record.copy, device),
                                process_.modules.globals(*module, device)};
}

void contents_audit::after_stage(const std::string& name, std::uint32_t number,
                                 const memory_snapshot& at_begin) {
  newest_serial_ = at_begin.newest_serial;
  if (number < stages_audited || std::has_single_bit(number)) {
    examine(fmt::format("after stage {}", in_quotes(name)), stage_budget);
  }
}

void contents_audit::at_ready() { examine("at ready", UINT64_MAX); }

std::vector<range> contents_audit::parts_of(const allocation& one) const {
  if (one.kind() != memory_kind::reservation) return process_.memory.not_scratch(one.addresses());
  std::vector<range> parts;
  for (const mapping& mapped : process_.mappings.inside(one.addresses())) {
    for (const range& part : process_.memory.not_scratch(mapped.addresses)) parts.push_back(part);
  }
  return parts;
}

digest contents_audit::digest_at(std::uint32_t device, range addresses, digest so_far) {
  for (std::uint64_t start = addresses.address; start < addresses.end(); start += limits::piece_bytes) {
    const range piece{start, std::min(limits::piece_bytes, addresses.end() - start)};
    so_far = add_piece(so_far, process_.devices.read(device, piece), start);
  }
  return so_far;
}

void contents_audit::examine(const std::string& moment, std::uint64_t budget) {
  process_.settle();
  for (const auto& [where, watched] : modules_) {
    const auto& [module, device] = where;
    if (process_.modules.by_handle(module->handle) != module || !process_.devices.has_context(device))
      continue;
    for (const global_variable& global : watched.globals) {
      digest contents;
      for (const range& part : process_.memory.not_scratch(global.addresses))
        contents = digest_at(device, part, contents);
      journal_.append(contents_seen{watched.name + ' ' + global.name, "global " + in_quotes(global.name),
                                    moment, contents});
    }
  }

  const std::shared_ptr<const memory_snapshot> memory = process_.memory.snapshot();
  const std::vector<buffer> chosen = choose_buffers(*memory, budget);
  std::vector<named_buffer> names;
  names.reserve(process_.declared.buffers.size());
  for (const auto& [name, addresses] : process_.declared.buffers) names.push_back({name, addresses});
  std::ranges::sort(names, {},
                    [](const named_buffer& one) { return std::tie(one.addresses.address, one.name); });
  for (auto first = chosen.begin(); first != chosen.end();) {
    auto end = first + 1;
    while (end != chosen.end() && are_close(*end[-1].live, *end->live)) ++end;
    examine_neighbours({first, end}, names, moment);
    first = end;
  }
}

// The smallest that fit the budget, by address.
std::vector<contents_audit::buffer> contents_audit::choose_buffers(const memory_snapshot& memory,
                                                                   std::uint64_t budget) const {
  std::vector<const allocation*> earlier;
  for (const allocation& one : memory.all) {
    if (one.serial <= newest_serial_ && one.repeats && !one.is_graph_owned() &&
        one.kind() != memory_kind::imported)
      earlier.push_back(&one);
  }
  std::ranges::sort(earlier, {}, [](const allocation* one) {
    return std::pair(one->addresses().size, one->record.address);
  });
  std::vector<buffer> chosen;
  for (const allocation* one : earlier) {
    std::vector<range> parts = parts_of(*one);
    std::uint64_t size = 0;
    for (const range& part : parts) size += part.size;
    if (size > budget) continue;
    budget -= size;
    chosen.push_back({one, std::move(parts)});
  }
  std::ranges::sort(chosen, {}, [](const buffer& one) { return one.live->record.address; });
  return chosen;
}

// Small buffers share a granule, so what lies between two of them is mapped too.
bool contents_audit::are_close(const allocation& first, const allocation& second) const {
  constexpr std::uint64_t most_bytes = 64 << 10;
  if (first.kind() != memory_kind::device || second.kind() != memory_kind::device ||
      first.device != second.device || second.addresses().end() - first.record.address > most_bytes)
    return false;
  const std::uint64_t granule = process_.devices.at(first.device).granule;
  return first.record.address / granule == (second.addresses().end() - 1) / granule;
}

// A copy waits for the GPU however small it is, so several neighbours are read with one.
void contents_audit::examine_neighbours(std::span<const buffer> neighbours,
                                        const std::vector<named_buffer>& names, const std::string& moment) {
  const allocation& first = *neighbours.front().live;
  std::string together;
  try {
    const range whole{first.record.address, neighbours.back().live->addresses().end() - first.record.address};
    if (neighbours.size() > 1) together = process_.devices.read(first.device, whole);
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): each is then read by itself
  }
  const auto add_part = [&](const digest& so_far, range part) {
    if (together.empty()) return digest_at(process_.device_of(part.address), part, so_far);
    return add_piece(so_far, together.substr(part.address - first.record.address, part.size), part.address);
  };
  std::vector<journal_entry> entries;
  entries.reserve(neighbours.size());
  for (const auto& [live, parts] : neighbours) {
    try {
      const auto groups = by_name(parts, names);
      for (const auto& [name, group] : groups) {
        std::string description = describe(live->record);
        if (!name.empty()) {
          const range whole = process_.declared.buffers.at(std::string(name));
          description = fmt::format("buffer {} ({} at {:#x})", in_quotes(name),
                                    count_text(whole.size, "byte"), whole.address);
        } else if (groups.size() > 1) {
          description.insert(0, "a part without a name of ");
        }
        // A skipped stage may have marked some as scratch, and then the starts have nothing to compare.
        const digest which =
            digest_of({reinterpret_cast<const char*>(group.data()), group.size() * sizeof(range)});
        digest contents;
        for (const range& part : group) contents = add_part(contents, part);
        entries.emplace_back(contents_seen{fmt::format("{:#x} {}", group.front().address, which.hex()),
                                           std::move(description), moment, contents});
      }
    } catch (const error&) {
      // Another thread may free it meanwhile, and the program's own mappings may be closed to the GPU.
      if (live->kind() != memory_kind::reservation && process_.memory.snapshot()->has(*live)) throw;
    }
  }
  journal_.append_all(entries);
}

}  // namespace medusa
