#include "capture/observations.hpp"

namespace medusa {

void observations::note_global(void* module_or_library, const global_variable& variable) {
  const module_pointer module = process_.modules.owner_of(module_or_library);
  if (!module) return;
  std::optional<std::uint32_t> device = module->device;
  if (module->is_library()) {
    const std::optional<library_part> part = process_.modules.library_of(module_or_library);
    device = process_.devices.known_context(part ? part->context : current_context());
  }
  if (!device) return;
  const std::lock_guard lock(mutex_);
  globals_[variable.addresses.address] = {module, *device, variable};
}

void observations::note_event(CUevent event, const created_event& created) {
  const std::lock_guard lock(mutex_);
  events_[event] = created;
}

void observations::forget_globals(void* module_or_library) {
  const std::lock_guard lock(mutex_);
  std::erase_if(globals_, [&](const auto& listed) {
    const known_global& global = listed.second;
    if (global.module->handle == module_or_library) process_.memory.unmark_scratch(global.variable.addresses);
    return global.module->handle == module_or_library;
  });
}

void observations::search_for_globals(const module_pointer& module, std::uint32_t device) {
  const std::lock_guard lock(mutex_);
  if (!searched_.emplace(module, device).second) return;
  for (const global_variable& variable : process_.modules.globals(*module, device)) {
    globals_[variable.addresses.address] = {module, device, variable};
  }
}

std::optional<known_global> observations::global_at(std::uint64_t address) const {
  const std::lock_guard lock(mutex_);
  // The globals of modules that were destroyed with their context are still listed, and are skipped.
  for (auto next = globals_.upper_bound(address); next != globals_.begin();) {
    const known_global& candidate = (--next)->second;
    if (process_.modules.by_handle(candidate.module->handle) != candidate.module) continue;
    if (address <= candidate.variable.addresses.end()) return candidate;
    break;
  }
  return std::nullopt;
}

std::optional<created_event> observations::event(CUevent handle) const {
  const std::lock_guard lock(mutex_);
  const auto found = events_.find(handle);
  return found == events_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace medusa
