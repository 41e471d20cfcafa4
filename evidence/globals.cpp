#include "evidence/globals.hpp"

#include <algorithm>
#include <set>

namespace medusa {
namespace {

std::uint64_t address_of_global(const listed_global& one) { return one.variable.addresses.address; }

}  // namespace

const listed_global* global_at(const global_list& globals, std::uint64_t address) {
  const auto next = std::ranges::upper_bound(globals, address, {}, address_of_global);
  return next != globals.begin() && address <= next[-1].variable.addresses.end() ? &next[-1] : nullptr;
}

void global_catalog::include(std::vector<module_record> modules) {
  const std::lock_guard lock(mutex_);
  included_ = std::move(modules);
}

void global_catalog::add_module(global_list& list, const module_pointer& module,
                                const module_record* record) {
  std::shared_ptr<const module_record> shared;
  for (std::uint32_t device = 0; device < process_.devices.count(); ++device) {
    CUcontext context = process_.devices.context_or_null(device);
    if (context == nullptr || (!module->is_library() && module->device != device)) continue;
    const auto [entry, is_new] = variables_.try_emplace({module, context});
    try {
      if (is_new) entry->second = process_.modules.globals(*module, device);
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): a library may have no code for this GPU
    }
    for (const global_variable& variable : entry->second) {
      if (!shared)
        shared =
            std::make_shared<module_record>(record != nullptr ? *record : process_.modules.describe(module));
      list.push_back({module, shared, device, variable});
    }
  }
}

global_list global_catalog::current() {
  const std::lock_guard lock(mutex_);

  global_list list;
  std::set<module_pointer> listed;
  for (const module_record& record : included_) {
    const module_pointer module = process_.modules.find(record);
    if (module && listed.insert(module).second) add_module(list, module, &record);
  }
  for (const module_pointer& module : process_.modules.in_use()) {
    if (listed.insert(module).second) add_module(list, module, nullptr);
  }
  std::erase_if(variables_, [&](const auto& cached) { return !listed.contains(cached.first.first); });
  std::ranges::sort(list, {}, address_of_global);
  return list;
}

}  // namespace medusa
