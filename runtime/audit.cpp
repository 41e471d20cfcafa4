#include "runtime/audit.hpp"

#include <algorithm>
#include <cstring>

#include "support/text.hpp"

namespace medusa {
namespace {

constexpr std::uint64_t stage_budget = 256 << 20;
constexpr std::uint32_t stages_audited = 16;  // and then those whose number is a power of two

// Pointers to the host's or the driver's memory differ in every start, and say nothing.
void blank_moving_pointers(std::string& bytes, std::uint64_t address) {
  constexpr range placed_at_random{0x550000000000, 0x800000000000 - 0x550000000000};
  for (std::size_t offset = round_up(address, 8) - address; offset + 8 <= bytes.size(); offset += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[offset], sizeof word);
    if (placed_at_random.holds(word)) std::memset(&bytes[offset], 0, sizeof word);
  }
}

struct named_range {
  range addresses;
  std::string_view name;
};

// An allocator of the program's may have cut many named buffers from one allocation. What has no name is
// under the empty one. `names` are in the order of their addresses, and may overlap.
std::map<std::string_view, std::vector<range>> by_name(const std::vector<range>& parts,
                                                       const std::vector<named_range>& names) {
  std::map<std::string_view, std::vector<range>> groups;
  auto named = names.begin();
  for (const range& part : parts) {
    for (std::uint64_t start = part.address; start < part.end();) {
      while (named != names.end() && named->addresses.end() <= start) ++named;
      const std::uint64_t next_name = named != names.end() ? named->addresses.address : part.end();
      const bool has_name = next_name <= start;
      const std::uint64_t end = std::min(part.end(), has_name ? named->addresses.end() : next_name);
      groups[has_name ? named->name : ""].push_back({start, end - start});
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
    std::string bytes =
        process_.devices.read(device, {start, std::min(limits::piece_bytes, addresses.end() - start)});
    blank_moving_pointers(bytes, start);
    so_far = chain(so_far, bytes);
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

  std::vector<allocation> earlier = process_.memory.snapshot()->all;
  std::erase_if(earlier, [&](const allocation& one) {
    return one.serial > newest_serial_ || !one.repeats || one.is_graph_owned() ||
           one.kind() == memory_kind::imported;
  });
  std::ranges::sort(
      earlier, {}, [](const allocation& one) { return std::pair(one.addresses().size, one.record.address); });
  std::vector<named_range> names;
  names.reserve(process_.declared.buffers.size());
  for (const auto& [name, addresses] : process_.declared.buffers) names.push_back({addresses, name});
  std::ranges::sort(names, {},
                    [](const named_range& one) { return std::pair(one.addresses.address, one.name); });
  for (const allocation& one : earlier) {
    const std::vector<range> parts = parts_of(one);
    std::uint64_t size = 0;
    for (const range& part : parts) size += part.size;
    if (size > budget) continue;
    budget -= size;
    try {
      const auto groups = by_name(parts, names);
      for (const auto& [name, group] : groups) {
        std::string description = describe(one.record);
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
        for (const range& part : group)
          contents = digest_at(process_.device_of(part.address), part, contents);
        journal_.append(contents_seen{fmt::format("{:#x} {}", group.front().address, which.hex()),
                                      std::move(description), moment, contents});
      }
    } catch (const error&) {
      // Another thread may free it meanwhile, and the program's own mappings may be closed to the GPU.
      if (one.kind() != memory_kind::reservation && process_.memory.snapshot()->has(one)) throw;
    }
  }
}

}  // namespace medusa
