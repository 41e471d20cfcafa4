#include "restore/stages/checks.hpp"

#include <algorithm>
#include <filesystem>

#include "restore/reporting/miss.hpp"
#include "restore/reporting/timeline.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

std::optional<std::string> id_if_readable(const std::string& path) {
  try {
    return file_id(path);
  } catch (const error&) {
    return std::nullopt;
  }
}

}  // namespace

void stage_checker::check(const chunk_source& chunks, const prepared_stage& prepared,
                          std::optional<std::uint32_t> current, bool is_code_cached) {
  const timeline_span span("compare with the capture");
  const stage_record& stage = prepared.stage->record;
  if (!is_code_cached) check_devices(stage);
  if (current != stage.device)
    missed(reason::gpu_changed, "the stage began on another of the program's GPUs than at capture");
  if (!is_code_cached) check_files(stage.files);
  declarations_.check_config(chunks, stage.config);
  check_dependencies(prepared);
  declarations_.check_names(chunks, stage.names);
}

void stage_checker::check_devices(const stage_record& stage) const {
  const std::vector<device_record> devices = process_.devices.describe();
  if (devices.size() < stage.devices.size()) {
    missed(reason::gpu_changed, "the program had used {} by then, and has now used {}",
           count_text(stage.devices.size(), "GPU"), devices.size());
  }
  for (std::size_t i = 0; i < stage.devices.size(); ++i) {
    if (devices[i].gpu != stage.devices[i].gpu)
      missed(reason::gpu_changed, "one of the GPUs was {}, and is now {}", stage.devices[i].gpu,
             devices[i].gpu);
    if (devices[i].ordinal_offset != stage.devices[i].ordinal_offset)
      missed(reason::gpu_changed, "the program uses its GPUs in another order");
  }
}

void stage_checker::check_files(const std::vector<file_record>& files) const {
  for (const file_record& one : files) {
    if (&one != &files.front()) {
      check_library(one);
    } else if (file_id(program_path()) != one.id) {
      missed(reason::program_changed, "the program {} has changed: it is another build than at capture",
             file_name(one.path));
    }
  }
}

// If the shared library is loaded, the loaded file counts, whatever its name. A library that the skipped
// stage would have loaded is looked for beside the program, which may have moved, and at its old path. Medusa
// cannot tell which of those two files the program would use, so neither may differ.
void stage_checker::check_library(const file_record& library) const {
  const std::string name = file_name(library.path);
  const std::vector<std::string> loaded = loaded_object_paths();
  std::vector<std::string> candidates;
  std::ranges::copy_if(loaded, std::back_inserter(candidates),
                       [&](const std::string& path) { return file_name(path) == name; });
  if (std::ranges::count(candidates, library.id, id_if_readable) != 0 ||
      std::ranges::count(loaded, library.id, loaded_build_id) != 0)
    return;
  if (candidates.empty()) {
    candidates = {std::filesystem::path(program_path()).parent_path() / library.path_from_program,
                  library.path};
  }
  bool found = false;
  for (const std::string& path : candidates) {
    const std::optional<std::string> id = id_if_readable(path);
    if (id && *id != library.id) {
      missed(reason::library_changed,
             "{}, which the stage's code came from, has changed: {} is another build than at capture", name,
             path);
    }
    found |= id.has_value();
  }
  if (!found)
    missed(reason::library_changed,
           "{}, which the stage's code came from, is neither loaded nor where it was", name);
}

void stage_checker::check_dependencies(const prepared_stage& prepared) {
  if (!baseline_.advance().empty()) live_dependencies_.clear();
  if (live_dependencies_.contains(prepared.dependencies)) return;
  bool needs_mappings = false;
  for (const allocation_record& needed : prepared.stage->record.dependencies) {
    check_allocation(needed);
    for (const range& mapped : needed.mapped) {
      needs_mappings = true;
      if (process_.mappings.covers(mapped)) continue;
      missed(reason::buffer_changed, "it needs the program's mapping of {} at {:#x}, which is not all there",
             count_text(mapped.size, "byte"), mapped.address);
    }
  }
  // The baseline does not show when memory is unmapped, so a list with mappings is checked each time.
  if (!needs_mappings) live_dependencies_.insert(prepared.dependencies);
}

void stage_checker::check_allocation(const allocation_record& needed) const {
  const allocation* live = baseline_.at(needed.address);
  if (live == nullptr || live->record.address != needed.address || live->record.key != needed.key) {
    if (needed.key.group.kind == memory_kind::imported) {
      missed(reason::peer_miss, "it needs {}, which is not there; rank {}, its owner, may not be restoring",
             describe(needed), needed.peer_rank);
    }
    missed(reason::buffer_changed, "it needs {}, which has not been allocated, or has another size",
           describe(needed));
  }
  if (live->record.siblings != needed.siblings) {
    missed(reason::buffer_changed, "it needs {}, one of {} of that size at capture, but now there are {}",
           describe(needed), needed.siblings, live->record.siblings);
  }
  if (live->record.order != needed.order) {
    missed(reason::buffer_changed,
           "it needs {}, but the buffers of that size were allocated in another order", describe(needed));
  }
  if (live->record.peer_rank != needed.peer_rank || live->record.peer_address != needed.peer_address) {
    missed(reason::buffer_changed, "it needs {} to be {:#x} of rank {}, but it is {:#x} of rank {}",
           describe(needed), needed.peer_address, needed.peer_rank, live->record.peer_address,
           live->record.peer_rank);
  }
}

void stage_checker::check_room(const stage_entry& entry, std::uint64_t held_before,
                               std::uint64_t graph_bytes) const {
  const memory_use& use = entry.memory;
  if (graph_bytes == 0 && !use.asked_for_free) return;
  const std::uint64_t free = free_memory();
  if (free < graph_bytes)
    missed(reason::out_of_memory, "its graphs need about {}, and {} is free", size_text(graph_bytes),
           size_text(free));
  if (!use.asked_for_free) return;

  // The stage sized what it saved by the free memory at capture, so all that the start went on to allocate
  // has to fit again.
  const std::uint64_t held = process_.memory.held();
  const std::uint64_t mapped = held - std::min(held, held_before);
  const std::uint64_t growth = use.held_later - std::min(use.held_later, use.held_at_begin);
  const std::uint64_t needed = std::min(growth + use.temporary, use.free_at_begin);
  if (free + mapped < needed) {
    missed(reason::out_of_memory,
           "it measured {} of free memory at capture, of which the start went on to need {}; now {} is free",
           size_text(use.free_at_begin), size_text(needed), size_text(free + mapped));
  }
}

}  // namespace medusa
