#include "capture/stage_memory.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace medusa {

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
      locate_(process),
      own_allocations_(process.memory.newer_than(history.at_begin.newest_serial())) {
  std::erase_if(own_allocations_, [&](const allocation& one) { return one.stage_id() != history.stage_id; });
  std::ranges::sort(own_allocations_, {}, [](const allocation& one) { return one.record.address; });
  for (const mapping& one : process.mappings.newer_than(history.newest_mapping_at_begin)) {
    mapped_since_begin_.add(one.addresses);
    if (one.stage_id == history.stage_id) own_mappings_.push_back(one);
  }
  std::ranges::sort(own_mappings_, {}, [](const mapping& one) { return one.addresses.address; });
}

saved_memory stage_memory_saver::save(const write_log& writes) {
  pointers_.refresh();
  save_copies(writes.copies());
  save_clones(writes.clones());
  save_own_contents([](const allocation& one) {
    return one.kind() == memory_kind::pinned || (one.kind() == memory_kind::device && !one.is_graph_owned());
  });
  save_mappings();
  save_fresh_globals();
  save_written(writes.written());
  try {
    save_other_fresh_globals();
    save_graph_memory();
    list_copy_sources(writes);
  } catch (const error& failure) {
    object_(failure.what());
  }
  contents_.flush();
  list_allocations();
  save_dependencies();
  warn_of_races();
  return std::move(result_);
}

allocation_record stage_memory_saver::named(allocation_record record) const {
  record.name = history_.declared_at_begin.name_of_allocation(record.address);
  return record;
}

void stage_memory_saver::save_own_contents(const std::function<bool(const allocation&)>& is_wanted) {
  std::vector<row_to_save> rows;
  for (const allocation& one : own_allocations_) {
    if (!is_wanted(one)) continue;
    for (const range& part : process_.memory.not_scratch(one.addresses()))
      rows.push_back({{part, tables_.device(one.device), one.record.address}, {0, part.address}});
  }
  contents_.save(rows, false);
}

// A graph that has run may have left results in the memory that it allocates. (What a stream capture both
// allocates and frees is marked as scratch.) Only memory that something points at is restored. Its contents
// may point at more such memory, so this repeats until no further buffer is used.
void stage_memory_saver::save_graph_memory() {
  for (std::size_t uses = 0; std::exchange(uses, pointers_.uses().size()) != pointers_.uses().size();) {
    save_own_contents(
        [&](const allocation& one) { return one.is_graph_owned() && pointers_.uses().contains(one.serial); });
  }
}

void stage_memory_saver::list_allocations() {
  std::vector<const allocation*> made;
  std::uint64_t graphs_own = 0;
  for (const allocation& one : own_allocations_) {
    if (one.is_graph_owned() && !pointers_.uses().contains(one.serial)) continue;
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
  std::vector<row_to_save> rows;
  for (const range& changed : process_.modules.changes_to_globals(module, device, is_data)) {
    for (const range& part : process_.memory.not_scratch(changed)) {
      const place start = pointers_.resolve(part.address);
      rows.push_back({{part, device, part.address - start.address}, start});
    }
  }
  contents_.save(rows, true);
}

// Saves what kernels wrote into the globals of the modules that the stage both loaded and uses.
void stage_memory_saver::save_fresh_globals() {
  for (const auto& [module, device] : tables_.modules_in_use()) {
    if (module->stage_id != history_.stage_id) continue;
    save_changed_globals(module, device);
    examined_.emplace(module, device);
  }
}

// Saves the changed globals of all other code that first ran in the stage, since a later stage or a request
// may read its globals. A library has globals on each GPU, and no hook sees on which of them its kernels ran.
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
      const allocation* holder = history_.at_begin.at(rest.address);
      const std::uint64_t end =
          holder != nullptr ? std::min(rest.end(), holder->addresses().end()) : rest.end();
      add_copy_source({rest.address, end - rest.address}, writes);
      rest = {end, rest.end() - end};
    }
  }
}

// Throws unless the source still holds what was copied, at an address that a later start can look at.
void stage_memory_saver::add_copy_source(range source, const write_log& writes) {
  const allocation* holder = history_.at_begin.at(source.address);
  const auto refuse = [&](std::string_view which) {
    const std::optional<known_global> global = seen_.global_at(source.address);
    const std::string name = holder != nullptr ? describe(named(holder->record))
                             : global          ? "global " + in_quotes(global->variable.name)
                                               : fmt::format("the memory at {:#x}", source.address);
    fail<unsaveable>(
        "it keeps a copy of {}, which {}, so a restore cannot tell whether the copy is stale. Make the copy "
        "outside the stage, or use medusa_mark_scratch if nothing depends on it",
        name, which);
  };
  if (!process_.memory.addresses().holds(source.address)) refuse("the driver has placed");
  if (holder == nullptr || !holder->repeats || holder->kind() == memory_kind::imported)
    refuse("is another process's, or may be elsewhere in another start");
  const bool is_live = process_.memory.is_live(*holder) &&
                       (holder->kind() != memory_kind::reservation ||
                        (process_.mappings.covers(source) && mapped_since_begin_.inside(source).empty()));
  if (!is_live) refuse("has been freed since");

  // Programs reuse the pinned buffers through which they upload data. So in a pinned source, the parts that
  // have been overwritten are not checked.
  const bool is_pinned = holder->kind() == memory_kind::pinned;
  const std::vector<range> intact = writes.not_overwritten(source);
  if (!is_pinned && intact != std::vector{source}) refuse("it has overwritten since");
  for (const range& part : intact) {
    (is_pinned ? result_.pinned_copy_sources : result_.copy_sources).add(part);
    pointers_.use(*holder, part.address);
  }
}

void stage_memory_saver::save_mappings() {
  std::vector<row_to_save> rows;
  for (const mapping& one : own_mappings_) {
    const auto found = history_.mapped.find(one.addresses.address);
    const created_memory* created = found != history_.mapped.end() ? found->second.get() : nullptr;
    if (created == nullptr || !created->is_plain) {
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
    for (const range& part : process_.memory.not_scratch(one.addresses))
      rows.push_back({locate_(part), {0, part.address}});
  }
  contents_.save(rows, false);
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

// Returns nothing if a restore must not, or need not, copy into this memory.
std::optional<memory_row> stage_memory_saver::clone_target(range target) {
  if (process_.memory.not_scratch(target).empty()) return std::nullopt;
  if (const auto global = seen_.global_at(target.address); global && global->variable.addresses.holds(target))
    return memory_row{target, global->device, global->variable.addresses.address};
  const std::optional<allocation> buffer = process_.memory.find(target.address);
  if (!buffer || buffer->kind() == memory_kind::imported ||
      (buffer->kind() == memory_kind::pinned && buffer->stage_id() != history_.stage_id))
    return std::nullopt;
  return locate_(target);
}

// A restore makes a clone again if its target still equals its source. If not, a kernel has changed one of
// them since the copy, and the target's bytes are saved like any others.
void stage_memory_saver::save_clones(const std::vector<logged_copy>& clones) {
  row_locator locate_source(process_);
  std::vector<row_copy> copies;
  for (const logged_copy& clone : clones) {
    if (const auto target = clone_target(clone.target()))
      copies.push_back({*target, locate_source(clone.from)});
  }
  const std::vector<bool> are_intact = compare_rows(process_.devices, copies);
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (!are_intact[i]) continue;
    const range target = copies[i].to.addresses;
    record_.copies.push_back({pointers_.resolve(copies[i].from.addresses.address),
                              pointers_.resolve(target.address), target.size});
    contents_.leave_out(target);
  }
}

void stage_memory_saver::save_written(const std::vector<range>& written) {
  std::vector<row_to_save> rows;
  for (const range& one : written) {
    for (range rest : process_.memory.not_scratch(one)) {
      while (rest.size != 0) {
        const std::uint64_t taken = take_written(rest, rows);
        rest = {rest.address + taken, rest.size - taken};
      }
    }
  }
  contents_.save(rows, true);
}

std::uint64_t stage_memory_saver::take_written(range written, std::vector<row_to_save>& rows) {
  const auto up_to = [&](std::uint64_t end) {
    return range{written.address, std::min(end, written.end()) - written.address};
  };
  if (const std::optional<allocation> buffer = process_.memory.find(written.address)) {
    range part = up_to(buffer->addresses().end());
    if (buffer->kind() == memory_kind::imported)
      fail<unsaveable>("it writes into another process's memory, {}", describe(buffer->record));
    if (buffer->kind() == memory_kind::reservation) {
      const std::optional<mapping> mapped = process_.mappings.find(written.address);
      const std::uint64_t granule = process_.devices.at(0).granule;
      part = up_to(mapped ? mapped->addresses.end() : round_up(written.address + 1, granule));
      if (!mapped || mapped->stage_id == history_.stage_id) return part.size;
    } else if (buffer->stage_id() == history_.stage_id) {
      return part.size;
    }
    pointers_.use(*buffer, part.address);
    rows.push_back({locate_(part), {0, part.address}});
    static_cast<void>(tables_.device(rows.back().row.device));
    return part.size;
  }
  if (process_.memory.addresses().holds(written.address)) {  // another thread has freed it
    const std::optional<allocation> next = process_.memory.next_after(written.address);
    return next ? up_to(next->record.address).size : written.size;
  }
  if (const auto global = seen_.global_at(written.address);
      global && global->variable.addresses.holds(written.address)) {
    const range whole = global->variable.addresses;
    const range part = up_to(whole.end());
    rows.push_back({{part, global->device, whole.address}, pointers_.resolve(part.address)});
    return part.size;
  }
  if (const auto kind = pointers_.driver_memory_at(written.address)) {
    fail<unsaveable>("it writes to {:#x}, in {}", written.address, *kind);
  }
  return written.size;  // pageable memory, which is the program's to save, or memory that is gone
}

// Returns the earlier mappings that the stage needs in a reservation. One of the program's buffers may run on
// through several mappings, so a pointer needs its own mapping and all that adjoin it.
std::vector<range> stage_memory_saver::mappings_used(const buffer_use& use) const {
  for (const std::uint64_t address : use.addresses) {
    const std::optional<mapping> mapped = process_.mappings.find(address);
    if (mapped && mapped->stage_id != history_.stage_id && mapped->serial > history_.newest_mapping_at_begin)
      fail<unsaveable>("it uses memory at {:#x} that another thread mapped during the stage", address);
  }
  const range reservation = use.buffer.addresses();
  std::vector<range> used;
  for (auto next = use.addresses.begin(); next != use.addresses.end();) {
    const range run = process_.mappings.run_at(*next);
    const std::uint64_t start = std::max(run.address, reservation.address);
    const std::uint64_t end = std::min(run.end(), reservation.end());
    if (*next >= end) {
      ++next;
      continue;
    }
    for (const range& earlier : mapped_since_begin_.outside({start, end - start})) {
      const auto first = use.addresses.lower_bound(earlier.address);
      if (first != use.addresses.end() && *first < earlier.end()) used.push_back(earlier);
    }
    next = use.addresses.lower_bound(end);
  }
  return used;
}

void stage_memory_saver::save_dependencies() {
  // A peer's graphs may use any exported buffer, and a peer's restore asks for them by address.
  if (process_.declared.ranks.world_size > 1) {
    for (const allocation& one : process_.memory.exported()) {
      if (one.repeats) pointers_.use(one, one.record.address);
    }
  }
  record_.dependencies.reserve(pointers_.uses().size());
  for (const auto& by_serial : pointers_.uses()) {
    const buffer_use& use = by_serial.second;
    const auto usage = [&] {
      return fmt::format("{} uses {}", use.graph_user.empty() ? "it" : use.graph_user,
                         describe(named(use.buffer.record)));
    };
    const std::optional<allocation> now = process_.memory.find(use.buffer.record.address);
    if (!now || now->serial != use.buffer.serial) {
      if (!use.graph_user.empty()) result_.warnings.push_back(usage() + ", which was freed afterwards");
      continue;
    }
    const std::vector<range> mapped =
        use.buffer.kind() == memory_kind::reservation ? mappings_used(use) : std::vector<range>();
    if (use.buffer.stage_id() == history_.stage_id) continue;
    if (use.buffer.serial > history_.at_begin.newest_serial())
      fail<unsaveable>("{}, which another thread allocated during the stage", usage());
    if (!use.buffer.repeats) fail<unsaveable>("{}, which was allocated before medusa_set_ranks", usage());

    allocation_record& needed =
        record_.dependencies.emplace_back(named(history_.at_begin.at(now->record.address)->record));
    needed.exported = now->record.exported;
    needed.mapped = mapped;
  }
}

// Buffers of one size are told apart by their order. If several threads allocate them, the order may change
// between starts, and only a name would show that.
void stage_memory_saver::warn_of_races() {
  std::set<size_class> warned_of;
  for (const allocation_record& needed : record_.dependencies) {
    const std::size_t threads = history_.at_begin.threads_of(needed.key.group);
    if (!needed.name.empty() || threads < 2 || !warned_of.insert(needed.key.group).second) continue;
    result_.warnings.push_back(
        fmt::format("{} threads race to allocate buffers of {}, and it depends on {}. If they swap places, a "
                    "restore cannot tell. Allocate them on one thread, or name them with medusa_name_buffer",
                    threads, count_text(needed.key.group.size, "byte"), describe(needed)));
  }
}

}  // namespace medusa
