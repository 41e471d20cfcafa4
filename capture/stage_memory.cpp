#include "capture/stage_memory.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace medusa {
namespace {

range_set mapped_in_both(const mapping_snapshot& first, const mapping_snapshot& second) {
  range_set both;
  for (const mapping& one : second.all) {
    const mapping* before = first.at(one.addresses.address);
    if (before != nullptr && before->serial == one.serial) both.add(one.addresses);
  }
  return both;
}

}  // namespace

stage_memory_saver::stage_memory_saver(process_state& process, observations& seen, stage_tables& tables,
                                       pointer_finder& pointers, chunk_sink& chunks,
                                       const memory_history& history, stage_record& record)
    : process_(process),
      seen_(seen),
      tables_(tables),
      pointers_(pointers),
      history_(history),
      record_(record),
      contents_(process.devices, pointers, chunks, record),
      at_end_(process.memory.snapshot()),
      mapped_at_end_(process.mappings.snapshot()) {}

std::vector<std::string> stage_memory_saver::save(const write_log& writes) {
  pointers_.refresh();
  save_copies(writes.copies());
  for (const logged_copy& clone : writes.clones()) save_clone(clone);
  const bool has_allocated = at_end_->newest_serial != history_.at_begin->newest_serial;
  if (has_allocated) save_allocations();
  if (mapped_at_end_ != history_.mapped_at_begin) save_mappings();
  save_fresh_globals();
  for (const range& written : writes.written()) {
    for (range rest : process_.memory.not_scratch(written)) {
      while (rest.size != 0) {
        const std::uint64_t saved = save_written(rest);
        rest = {rest.address + saved, rest.size - saved};
      }
    }
  }
  contents_.flush();
  if (has_allocated) list_allocations();
  save_dependencies();
  warn_of_races();
  return std::move(warnings_);
}

allocation_record stage_memory_saver::named(allocation_record record) const {
  const auto found = history_.setting->name_of.find(record.address);
  if (found != history_.setting->name_of.end()) record.name = found->second;
  return record;
}

void stage_memory_saver::save_allocations() {
  for (const allocation& one : at_end_->all) {
    const bool has_contents =
        one.kind() == memory_kind::pinned || (one.kind() == memory_kind::device && !one.is_graph_owned());
    if (one.scope() != history_.scope || !has_contents) continue;
    for (const range& part : process_.memory.not_scratch(one.addresses()))
      contents_.save(part, {0, part.address}, tables_.device(one.device), false);
  }
}

void stage_memory_saver::list_allocations() {
  std::vector<const allocation*> made;
  std::uint64_t graphs_own = 0;
  for (const allocation& one : at_end_->all) {
    if (one.scope() != history_.scope || (one.is_graph_owned() && !pointers_.uses().contains(one.serial)))
      continue;
    made.push_back(&one);
    if (one.is_graph_owned()) graphs_own += one.addresses().size;
  }
  std::ranges::sort(made, {}, &allocation::serial);
  for (const allocation* one : made) {
    static_cast<void>(tables_.device(one->device));
    allocation_record& saved = record_.allocations.emplace_back(one->record);
    if (one->kind() != memory_kind::imported) continue;
    const auto [token, times_open] = process_.peers.origin_of(*one);
    if (saved.peer_rank >= history_.ballots.size() || history_.ballots[saved.peer_rank].peer_token != token) {
      fail<unsaveable>("it opens the memory of a process that is none of the ranks of medusa_set_ranks");
    }
    saved.flags = times_open;
  }
  if (graphs_own > 256 << 20) {
    warnings_.push_back(fmt::format(
        "its graphs allocate {} with cuMemAllocAsync. A restore holds all that at once, where the driver "
        "would let graphs share it. Give the library a workspace, as cublasSetWorkspace does",
        size_text(graphs_own)));
  }
}

// What kernels wrote into the globals of a module that the stage itself loaded.
void stage_memory_saver::save_fresh_globals() {
  for (const auto& [module, device] : tables_.modules_in_use()) {
    if (module->scope != history_.scope) continue;
    seen_.search_for_globals(module, device);
    for (const range& changed : process_.modules.changes_to_globals(module, device)) {
      for (const range& part : process_.memory.not_scratch(changed))
        contents_.save(part, pointers_.resolve(part.address), device, true);
    }
  }
}

void stage_memory_saver::save_mappings() {
  for (const mapping& one : mapped_at_end_->all) {
    if (one.scope != history_.scope) continue;
    const auto created =
        std::find_if(history_.created.rbegin(), history_.created.rend(), [&](const created_memory& memory) {
          return std::ranges::find(memory.mapped_at, one.addresses) != memory.mapped_at.end();
        });
    if (created == history_.created.rend() || !created->is_plain) {
      fail<unsaveable>("the memory that it maps at {:#x} is shared, or was created before the stage",
                       one.addresses.address);
    }
    const CUmemAllocationProp& properties = created->properties;
    const std::optional<std::uint32_t> owner = process_.devices.known_ordinal(properties.location.id);
    if (properties.location.type != CU_MEM_LOCATION_TYPE_DEVICE || !owner) {
      fail<unsaveable>("the memory that it maps at {:#x} is not on a GPU that was in use",
                       one.addresses.address);
    }
    mapping_record saved{
        one.addresses, tables_.device(*owner), properties.requestedHandleTypes,
        std::string(reinterpret_cast<const char*>(&properties.allocFlags), sizeof properties.allocFlags)};
    for (std::uint32_t device = 0; device < record_.devices.size(); ++device) {
      const CUmemLocation location{CU_MEM_LOCATION_TYPE_DEVICE, process_.devices.at(device).ordinal};
      unsigned long long flags = 0;
      MEDUSA_CUDA(cuMemGetAccess, &flags, &location, one.addresses.address);
      if (flags != 0) saved.access.push_back({device, static_cast<std::uint32_t>(flags)});
    }
    record_.mappings.push_back(std::move(saved));
    static_cast<void>(pointers_.resolve(one.addresses.address));
    for (const range& part : process_.memory.not_scratch(one.addresses)) {
      contents_.save(part, {0, part.address}, process_.device_of(part.address), false);
    }
  }
}

void stage_memory_saver::save_copies(const std::vector<logged_copy>& copies) {
  for (const logged_copy& copy : copies) {
    contents_.count_earlier(copy.from.size);
    try {
      record_.copies.push_back(
          {pointers_.resolve(copy.from.address), pointers_.resolve(copy.to), copy.from.size});
    } catch (const unsaveable& failure) {
      fail<unsaveable>("one of its copies cannot be saved: {}", failure.what());
    }
  }
}

// A kernel may have changed it since, which the bytes show.
void stage_memory_saver::save_clone(const logged_copy& clone) {
  const range target{clone.to, clone.from.size};
  const std::optional<known_global> global = seen_.global_at(clone.to);
  const allocation* buffer = at_end_->at(clone.to);
  const bool is_global = global && global->variable.addresses.holds(target);
  if ((!is_global && (buffer == nullptr || buffer->kind() == memory_kind::imported ||
                      (buffer->kind() == memory_kind::pinned && buffer->scope() != history_.scope))) ||
      process_.memory.not_scratch(target).empty()) {
    return;
  }
  const std::uint32_t device = is_global ? global->device : process_.device_of(clone.to);
  for (std::uint64_t done = 0; done < target.size; done += limits::piece_bytes) {
    const std::uint64_t size = std::min(limits::piece_bytes, target.size - done);
    if (process_.devices.read(device, {clone.to + done, size}) !=
        process_.devices.read(process_.device_of(clone.from.address), {clone.from.address + done, size}))
      return;
  }
  record_.copies.push_back({pointers_.resolve(clone.from.address), pointers_.resolve(clone.to), target.size});
  contents_.leave_out(target);
}

std::uint64_t stage_memory_saver::save_written(range written) {
  const auto up_to = [&](std::uint64_t end) {
    return range{written.address, std::min(end, written.end()) - written.address};
  };
  if (const allocation* buffer = at_end_->at(written.address)) {
    range part = up_to(buffer->addresses().end());
    if (buffer->kind() == memory_kind::imported)
      fail<unsaveable>("it writes into another process's memory, {}", describe(buffer->record));
    if (buffer->kind() == memory_kind::reservation) {
      const mapping* mapped = mapped_at_end_->at(written.address);
      const std::uint64_t granule = process_.devices.at(0).granule;
      part = up_to(mapped != nullptr ? mapped->addresses.end() : round_up(written.address + 1, granule));
      if (mapped == nullptr || mapped->scope == history_.scope) return part.size;
    } else if (buffer->scope() == history_.scope) {
      return part.size;
    }
    pointers_.use(*buffer, part.address);
    contents_.save(part, {0, part.address}, tables_.device(process_.device_of(part.address)), true);
    return part.size;
  }
  if (process_.memory.addresses().holds(written.address)) {  // another thread has freed it
    const auto next = std::ranges::upper_bound(at_end_->all, written.address, {},
                                               [](const allocation& one) { return one.record.address; });
    return next == at_end_->all.end() ? written.size : up_to(next->record.address).size;
  }
  if (const auto global = seen_.global_at(written.address);
      global && global->variable.addresses.holds(written.address)) {
    const range part = up_to(global->variable.addresses.end());
    contents_.save(part, pointers_.resolve(part.address), global->device, true);
    return part.size;
  }
  if (const auto kind = pointers_.driver_memory_at(written.address)) {
    fail<unsaveable>("it writes to {:#x}, in {}", written.address, *kind);
  }
  return written.size;  // pageable memory, which is the program's to save, or memory that is gone
}

// A buffer may run on through several mappings, so all that touch the one pointed at count.
std::vector<range> stage_memory_saver::mappings_used(const buffer_use& use) const {
  const bool has_changed = mapped_at_end_ != history_.mapped_at_begin;
  const range_set unchanged =
      has_changed ? mapped_in_both(*history_.mapped_at_begin, *mapped_at_end_) : range_set();
  const range_set& earlier = has_changed ? unchanged : mapped_at_end_->covered;
  for (const std::uint64_t address : use.addresses) {
    const mapping* mapped = mapped_at_end_->at(address);
    if (mapped != nullptr && mapped->scope != history_.scope && !earlier.covers(mapped->addresses)) {
      fail<unsaveable>("it uses memory at {:#x} that another thread mapped during the stage", address);
    }
  }
  std::vector<range> runs = earlier.inside(use.buffer.addresses());
  std::erase_if(runs, [&](const range& run) {
    const auto first = use.addresses.lower_bound(run.address);
    return first == use.addresses.end() || *first >= run.end();
  });
  return runs;
}

void stage_memory_saver::save_dependencies() {
  // A peer's graphs may use these, and a peer's restore asks for them by address.
  if (process_.declared.ranks.world_size > 1) {
    for (const allocation& one : at_end_->all) {
      if (one.record.exported && one.repeats) pointers_.use(one, one.record.address);
    }
  }
  record_.dependencies.reserve(pointers_.uses().size());
  for (const auto& by_serial : pointers_.uses()) {
    const buffer_use& use = by_serial.second;
    const auto usage = [&] {
      return fmt::format("{} uses {}", use.graph_user.empty() ? "it" : use.graph_user,
                         describe(named(use.buffer.record)));
    };
    if (!at_end_->has(use.buffer)) {
      if (!use.graph_user.empty()) warnings_.push_back(usage() + ", which was freed afterwards");
      continue;
    }
    const std::vector<range> mapped =
        use.buffer.kind() == memory_kind::reservation ? mappings_used(use) : std::vector<range>();
    if (use.buffer.scope() == history_.scope) continue;
    if (!history_.at_begin->has(use.buffer))
      fail<unsaveable>("{}, which another thread allocated during the stage", usage());
    if (!use.buffer.repeats) fail<unsaveable>("{}, which was allocated before medusa_set_ranks", usage());

    const allocation_record& now = at_end_->at(use.buffer.record.address)->record;
    allocation_record& needed =
        record_.dependencies.emplace_back(named(history_.at_begin->at(now.address)->record));
    needed.exported = now.exported;
    needed.scratch = now.scratch;
    needed.mapped = mapped;
  }
}

// Buffers of one size are told apart by their order, which threads may swap unseen. A name would show it.
void stage_memory_saver::warn_of_races() {
  std::map<size_class, std::size_t> racing = history_.setting->racing;
  for (const allocation_record& needed : record_.dependencies) {
    const auto allocators = racing.find(needed.key.group);
    if (!needed.name.empty() || allocators == racing.end()) continue;
    warnings_.push_back(
        fmt::format("{} threads race to allocate buffers of {}, and it depends on {}. If they swap places, a "
                    "restore cannot tell. Allocate them on one thread, or name them with medusa_name_buffer",
                    allocators->second, count_text(needed.key.group.size, "byte"), describe(needed)));
    racing.erase(allocators);
  }
}

}  // namespace medusa
