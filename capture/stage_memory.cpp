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
                                       const memory_history& history, stage_record& record, objector object)
    : process_(process),
      seen_(seen),
      tables_(tables),
      pointers_(pointers),
      history_(history),
      record_(record),
      object_(std::move(object)),
      contents_(process.devices, pointers, chunks, record, object_),
      at_end_(process.memory.snapshot()),
      mapped_at_end_(process.mappings.snapshot()) {}

saved_memory stage_memory_saver::save(const write_log& writes) {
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
  try {
    save_other_fresh_globals();
    if (has_allocated) save_graph_memory();
    list_copy_sources(writes);
  } catch (const error& failure) {
    object_(failure.what());
  }
  contents_.flush();
  if (has_allocated) list_allocations();
  save_dependencies();
  warn_of_races();
  return std::move(result_);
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
    if (one.stage_id() != history_.stage_id || !has_contents) continue;
    for (const range& part : process_.memory.not_scratch(one.addresses()))
      contents_.save(part, {0, part.address}, tables_.device(one.device), false);
  }
}

// A graph that has run may have left something for others in the memory that it allocates. What a capture
// both allocates and frees is marked as scratch. Only memory that something points at is restored, and its
// contents may point at more.
void stage_memory_saver::save_graph_memory() {
  for (std::size_t uses = 0; std::exchange(uses, pointers_.uses().size()) != pointers_.uses().size();) {
    for (const allocation& one : at_end_->all) {
      if (one.stage_id() != history_.stage_id || !one.is_graph_owned() ||
          !pointers_.uses().contains(one.serial))
        continue;
      for (const range& part : process_.memory.not_scratch(one.addresses()))
        contents_.save(part, {0, part.address}, tables_.device(one.device), false);
    }
  }
}

void stage_memory_saver::list_allocations() {
  std::vector<const allocation*> made;
  std::uint64_t graphs_own = 0;
  for (const allocation& one : at_end_->all) {
    if (one.stage_id() != history_.stage_id ||
        (one.is_graph_owned() && !pointers_.uses().contains(one.serial)))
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
    result_.warnings.push_back(fmt::format(
        "its graphs allocate {} with cuMemAllocAsync. A restore holds all that at once, where the driver "
        "would let graphs share it. Give the library a workspace, as cublasSetWorkspace does",
        size_text(graphs_own)));
  }
}

void stage_memory_saver::save_changed_globals(const module_pointer& module, std::uint32_t device) {
  const auto is_data = [&](std::uint64_t address) {
    return process_.memory.addresses().holds(address) || process_.driver_memory.find(address) ||
           seen_.global_at(address);
  };
  seen_.search_for_globals(module, device);
  for (const range& changed : process_.modules.changes_to_globals(module, device, is_data)) {
    for (const range& part : process_.memory.not_scratch(changed))
      contents_.save(part, pointers_.resolve(part.address), device, true);
  }
}

// What kernels wrote into the globals of a module that the stage itself loaded, and that it saves anyway.
void stage_memory_saver::save_fresh_globals() {
  for (const auto& [module, device] : tables_.modules_in_use()) {
    if (module->stage_id != history_.stage_id) continue;
    save_changed_globals(module, device);
    examined_.emplace(module, device);
  }
}

// The same for all other code that first ran in the stage, since a later stage or a request may read its
// globals. A library has globals on each GPU, and no hook sees on which of them its kernels ran.
void stage_memory_saver::save_other_fresh_globals() {
  std::vector<std::pair<module_pointer, std::uint32_t>> fresh;
  for (const module_pointer& module : process_.modules.first_used_in(history_.stage_id)) {
    for (std::uint32_t device = 0, count = process_.devices.count(); device < count; ++device) {
      const bool is_there =
          process_.devices.has_context(device) && (module->is_library() || module->device == device);
      if (is_there && !examined_.contains({module, device})) fresh.emplace_back(module, device);
    }
  }
  // The globals of one module may point into another.
  for (const auto& [module, device] : fresh) seen_.search_for_globals(module, device);
  for (const auto& [module, device] : fresh) save_changed_globals(module, device);
}

// Saved bytes that came from earlier memory are right only in a start where that memory holds the same.
void stage_memory_saver::list_copy_sources(const write_log& writes) {
  range_set sources;
  for (const range& saved : contents_.saved()) {
    for (const logged_copy& origin : writes.origins_of(saved)) {
      for (const range& part : process_.memory.not_scratch(origin.from)) sources.add(part);
    }
  }
  for (range rest : sources.all()) {
    while (rest.size != 0) {  // neighbouring buffers have become one range
      const allocation* holder = history_.at_begin->at(rest.address);
      const std::uint64_t end =
          holder != nullptr ? std::min(rest.end(), holder->addresses().end()) : rest.end();
      add_copy_source({rest.address, end - rest.address}, writes);
      rest = {end, rest.end() - end};
    }
  }
}

// Throws unless the source still holds what was copied, at an address that a later start can look at.
void stage_memory_saver::add_copy_source(range source, const write_log& writes) {
  const allocation* holder = history_.at_begin->at(source.address);
  const auto refuse = [&](std::string_view which) {
    const std::optional<known_global> global = seen_.global_at(source.address);
    const std::string name = holder != nullptr ? describe(named(holder->record))
                             : global          ? "global " + in_quotes(global->variable.name)
                                               : fmt::format("the memory at {:#x}", source.address);
    fail<unsaveable>(
        "it keeps a copy of {}, which {}, so a restore cannot tell whether the copy is stale. Make the copy "
        "outside "
        "the stage, or use medusa_mark_scratch if nothing depends on it",
        name, which);
  };
  if (!process_.memory.addresses().holds(source.address)) refuse("the driver has placed");
  if (holder == nullptr || !holder->repeats || holder->kind() == memory_kind::imported)
    refuse("is another process's, or may be elsewhere in another start");
  const bool is_live = at_end_->has(*holder) &&
                       (holder->kind() != memory_kind::reservation ||
                        (mapped_at_end_ == history_.mapped_at_begin
                             ? mapped_at_end_->covered.covers(source)
                             : mapped_in_both(*history_.mapped_at_begin, *mapped_at_end_).covers(source)));
  if (!is_live) refuse("has been freed since");

  // Programs stage their transfers in pinned buffers and use those again, so a part that was overwritten is
  // let go.
  const bool is_pinned = holder->kind() == memory_kind::pinned;
  const std::vector<range> intact = writes.not_overwritten(source);
  if (!is_pinned && intact != std::vector{source}) refuse("it has overwritten since");
  for (const range& part : intact) {
    (is_pinned ? result_.pinned_copy_sources : result_.copy_sources).add(part);
    pointers_.use(*holder, part.address);
  }
}

void stage_memory_saver::save_mappings() {
  for (const mapping& one : mapped_at_end_->all) {
    if (one.stage_id != history_.stage_id) continue;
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
                      (buffer->kind() == memory_kind::pinned && buffer->stage_id() != history_.stage_id))) ||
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
      if (mapped == nullptr || mapped->stage_id == history_.stage_id) return part.size;
    } else if (buffer->stage_id() == history_.stage_id) {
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
    if (mapped != nullptr && mapped->stage_id != history_.stage_id && !earlier.covers(mapped->addresses)) {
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
      if (!use.graph_user.empty()) result_.warnings.push_back(usage() + ", which was freed afterwards");
      continue;
    }
    const std::vector<range> mapped =
        use.buffer.kind() == memory_kind::reservation ? mappings_used(use) : std::vector<range>();
    if (use.buffer.stage_id() == history_.stage_id) continue;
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
    result_.warnings.push_back(
        fmt::format("{} threads race to allocate buffers of {}, and it depends on {}. If they swap places, a "
                    "restore cannot tell. Allocate them on one thread, or name them with medusa_name_buffer",
                    allocators->second, count_text(needed.key.group.size, "byte"), describe(needed)));
    racing.erase(allocators);
  }
}

}  // namespace medusa
