#include "evidence/state.hpp"

#include <algorithm>

#include "runtime/graphs/live_nodes.hpp"

namespace medusa {
namespace {

// Tables of pointers are small. Larger areas are not searched for pointers.
constexpr std::uint64_t most_portable_bytes = 1 << 20;

void read_digests(memory_reader& reader, const memory_survey& survey, const memory_part& part,
                  area_seen& area) {
  if (part.addresses.size > most_portable_bytes) {
    area.digests = reader.digests(part);
    return;
  }
  std::string bytes = reader.read(part);
  area.digests = block_digests(bytes);
  if (survey.make_portable(bytes, part.addresses.address)) area.portable_digests = block_digests(bytes);
}

std::vector<function_attribute> read_attributes(process_state& process, const loaded_module& module,
                                                const kernel_record& wanted) {
  const context_scope scope(process.devices.context(wanted.device));
  CUfunction function = nullptr;
  CUkernel kernel = nullptr;
  if (module.is_library()) {
    MEDUSA_CUDA(cuLibraryGetKernel, &kernel, static_cast<CUlibrary>(module.handle), wanted.name.c_str());
    MEDUSA_CUDA(cuKernelGetFunction, &function, kernel);
  } else {
    MEDUSA_CUDA(cuModuleGetFunction, &function, static_cast<CUmodule>(module.handle), wanted.name.c_str());
  }
  return live::attributes_of(function, wanted.is_library_kernel ? kernel : nullptr,
                             process.devices.at(wanted.device).ordinal);
}

}  // namespace

void ignore_blocks(area_seen& area, const range_set& ignored) {
  const range whole{area.holder_address + area.span.offset, area.span.size};
  const std::uint64_t step = block_bytes(whole.size);
  for (const range& part : area.digests.empty() ? std::vector<range>() : ignored.inside(whole)) {
    const std::uint64_t last = (part.end() - 1 - whole.address) / step;
    for (std::uint64_t block = (part.address - whole.address) / step; block <= last; ++block)
      area.digests[block] = no_digest;
  }
}

void add_digests(process_state& process, const memory_survey& survey, std::vector<area_seen>& areas) {
  memory_reader reader(process.devices, total_bytes(areas));
  for (area_seen& area : areas) {
    area.digests.clear();
    area.portable_digests.clear();
    const std::optional<located_span> found = survey.locate(area.span);
    if (!found) continue;
    area.holder_address = found->owner->addresses.address;
    const std::vector<range> kept = process.memory.not_scratch(found->part.addresses);
    if (kept.empty()) {
      area.digests.resize(block_count(area.span.size), no_digest);
      continue;
    }
    try {
      read_digests(reader, survey, found->part, area);
    } catch (const driver_error& failure) {
      // Another thread may have freed it since the survey.
      if (failure.status() != CUDA_ERROR_INVALID_VALUE) throw;
    }
    range_set scratch;
    scratch.add(found->part.addresses);
    for (const range& part : kept) scratch.remove(part);
    ignore_blocks(area, scratch);
  }
}

void state_taker::note_kernels(const stage_record& stage) {
  for (const kernel_record& kernel : stage.kernels) {
    const module_record& module = stage.modules.at(kernel.module);
    const auto [entry, is_new] = kernels_.try_emplace(
        {module.image, module.copy, kernel.name, kernel.device, kernel.is_library_kernel});
    if (!is_new) continue;
    entry->second = {module, {0, kernel.name, kernel.device, kernel.is_library_kernel}};
    entry->second.module.parts.clear();
  }
}

// A kernel whose module is not loaded gets no attributes.
void state_taker::add_attributes(std::vector<kernel_seen>& kernels) {
  for (kernel_seen& one : kernels) {
    const module_pointer module = process_.modules.find(one.module);
    one.kernel.attributes = module && process_.devices.has_context(one.kernel.device)
                                ? read_attributes(process_, *module, one.kernel)
                                : std::vector<function_attribute>();
  }
}

// A restored start may lack a module that a stage loaded. If it loads the module later, the globals have
// their initial values. That is a difference only for the globals that have changed in this start.
void state_taker::mark_changed_globals(const memory_survey& survey, std::vector<area_seen>& areas) {
  std::set<std::pair<module_pointer, std::uint32_t>> examined;
  range_set changed;
  const auto is_data = [&](std::uint64_t address) { return survey.at(address) != nullptr; };
  for (area_seen& area : areas) {
    if (area.kind != area_kind::global || area.stage_id == 0) continue;
    const located_span found = survey.locate(area.span).value();
    const listed_global& global = *found.owner->global;
    if (examined.emplace(global.module, global.device).second) {
      for (const range& one : process_.modules.changes_to_globals(global.module, global.device, is_data))
        changed.add(one);
    }
    area.must_exist = !changed.inside(found.part.addresses).empty();
  }
}

std::optional<state_seen> state_taker::take(std::uint64_t most_bytes) {
  const memory_survey survey(process_, globals_);
  state_seen state{.areas = survey.areas()};
  if (total_bytes(state.areas) > most_bytes) return std::nullopt;
  process_.settle();
  add_digests(process_, survey, state.areas);
  mark_changed_globals(survey, state.areas);

  std::set<const module_record*> modules;
  for (const holder& one : survey.holders()) {
    if (one.global != nullptr && modules.insert(one.global->record.get()).second)
      state.modules.push_back(*one.global->record);
  }
  for (const configured_kernel& one : process_.modules.configured_kernels()) {
    note_kernels({.modules = {process_.modules.describe(one.module)},
                  .kernels = {{0, one.name, one.device, one.is_library_kernel}}});
  }
  for (const auto& [key, kernel] : kernels_) state.kernels.push_back(kernel);
  add_attributes(state.kernels);
  std::erase_if(state.kernels, [](const kernel_seen& one) { return one.kernel.attributes.empty(); });
  return state;
}

state_seen state_taker::take_like(const state_seen& expected) {
  process_.settle();
  state_seen state = expected;
  add_digests(process_, memory_survey(process_, globals_), state.areas);
  add_attributes(state.kernels);
  return state;
}

}  // namespace medusa
