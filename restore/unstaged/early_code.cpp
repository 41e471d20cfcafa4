#include "restore/unstaged/early_code.hpp"

#include <algorithm>

#include "restore/reporting/miss.hpp"
#include "restore/reporting/timeline.hpp"
#include "runtime/graphs/live_nodes.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

// The wait for the background's load is limited. The program may be loading from the constructor of a shared
// object, which holds the dynamic loader's lock, and the driver may need that lock for the background.
constexpr std::chrono::seconds longest_wait{10};

std::string key_of(const module_record& record) {
  std::string key = fmt::format("{} {} {} {}", record.image.hex(), record.call == load_call::library_data,
                                record.device, record.copy);
  for (const jit_option& one : record.options) key += fmt::format(" {}={}", one.option, one.value);
  return key;
}

std::string key_of(std::uint32_t module, const kernel_record& record) {
  std::string key = fmt::format("{} {}", module, record.device);
  for (const function_attribute& one : record.attributes)
    key += fmt::format(" {}{}={}", one.of_kernel ? "k" : "", one.attribute, one.value);
  return key + ':' + record.name;
}

}  // namespace

early_code::needs early_code::add(const stage_record& record) {
  needs result;
  for (const module_record& module : record.modules) {
    const auto [known, is_new] = module_numbers_.try_emplace(key_of(module), modules_.size());
    if (is_new) modules_.push_back({module});
    result.modules.push_back(known->second);
  }
  for (const kernel_record& kernel : record.kernels) {
    const std::uint32_t module = result.modules.at(kernel.module);
    const auto [known, is_new] = kernel_numbers_.try_emplace(key_of(module, kernel), kernels_.size());
    if (is_new) kernels_.push_back({module, kernel});
    result.kernels.push_back(known->second);
  }
  return result;
}

std::shared_lock<std::shared_timed_mutex> early_code::hold_loads() {
  return {loading_, std::chrono::system_clock::now() + longest_wait};
}

void early_code::note_adopted(void* module_or_library) {
  const std::lock_guard lock(adopted_mutex_);
  adopted_.insert(module_or_library);
}

void early_code::load_image(module_need& need) {
  const timeline_span span("load an image of", need.record.origin);
  std::vector<std::string> parts;
  parts.reserve(need.record.parts.size());
  for (const blob& part : need.record.parts) parts.push_back(get_blob(chunks_, part));
  auto image = std::make_shared<owned_image>(need.record.wrapper_version, std::move(parts));

  // What the program is loading may be this very image. The end of its call brings another round.
  const std::unique_lock alone(loading_, std::try_to_lock);
  if (!alone) return;
  need.found = process_.modules.find(need.record);
  if (need.found) return;
  need.found = loaded_.emplace_back(process_.modules.load(need.record, std::move(image)));
  const std::lock_guard lock(adopted_mutex_);
  adopted_.erase(need.found->handle);  // an earlier module may have had this handle
}

bool early_code::find(module_need& need, bool has_room) {
  if (need.found || std::exchange(need.round, round_) == round_) return need.found != nullptr;
  need.found = process_.modules.find(need.record);
  if (!need.found && need.may_load && has_room && !need.record.parts.empty() &&
      process_.devices.has_context(need.record.device)) {
    try {
      load_image(need);
    } catch (const error&) {
      need.may_load = false;  // the program loads it, and meets any failure itself
    }
  }
  need.may_load &= !need.found;
  return need.found != nullptr;
}

bool early_code::find(kernel_need& need) {
  if (need.found.function != nullptr) return true;
  const module_pointer& module = modules_[need.module].found;
  if (need.has_failed || !module || !process_.devices.has_context(need.record.device)) return false;
  const timeline_span span("load kernel", need.record.name);
  try {
    const context_scope scope(process_.devices.context(need.record.device));
    restored_stage::kernel found;
    const char* name = need.record.name.c_str();
    if (module->is_library()) {
      MEDUSA_CUDA(cuLibraryGetKernel, &found.in_library, static_cast<CUlibrary>(module->handle), name);
      MEDUSA_CUDA(cuKernelGetFunction, &found.function, found.in_library);
    } else {
      MEDUSA_CUDA(cuModuleGetFunction, &found.function, static_cast<CUmodule>(module->handle), name);
    }
    MEDUSA_CUDA(cuFuncLoad, found.function);
    need.found = found;
    if (counted_.insert(found.function).second) ++kernels_loaded_;
  } catch (const error&) {
    need.has_failed = true;
  }
  return !need.has_failed;
}

const char* early_code::load(const needs& wanted, bool has_room) {
  const char* obstacle = nullptr;
  for (const std::uint32_t number : wanted.modules) {
    if (!find(modules_[number], has_room)) obstacle = "the program had not loaded an image that it uses";
  }
  if (!has_room) return "the GPU has too little free memory";
  for (const std::uint32_t number : wanted.kernels) {
    if (!find(kernels_[number]) && obstacle == nullptr) obstacle = "one of its kernels could not be loaded";
  }
  return obstacle;
}

bool early_code::has_attributes(const kernel_need& need) const {
  const context_scope scope(process_.devices.context(need.record.device));
  const CUdevice ordinal = process_.devices.at(need.record.device).ordinal;
  return std::ranges::all_of(need.record.attributes, [&](const function_attribute& one) {
    const auto which = static_cast<CUfunction_attribute>(one.attribute);
    int value = 0;
    if (one.of_kernel) {
      MEDUSA_CUDA(cuKernelGetAttribute, &value, which, need.found.in_library, ordinal);
    } else {
      MEDUSA_CUDA(cuFuncGetAttribute, &value, which, need.found.function);
    }
    return value == one.value;
  });
}

const char* early_code::check_attributes(const needs& wanted) {
  const std::uint64_t version = process_.modules.attributes_version();
  for (const std::uint32_t number : wanted.kernels) {
    kernel_need& need = kernels_[number];
    if (need.version != version) need.has_attributes = has_attributes(need);
    need.version = version;
    if (!need.has_attributes) return "the program had not given one of its kernels the recorded attributes";
  }
  return nullptr;
}

void early_code::resolve(const needs& wanted, restored_stage& stage) const {
  for (std::uint32_t device = 0; device < stage.record.devices.size(); ++device)
    stage.contexts.push_back(process_.devices.context_or_null(device));
  for (const std::uint32_t number : wanted.kernels) stage.kernels.push_back(kernels_[number].found);
  for (const global_record& global : stage.record.globals) {
    const std::optional<range> found = process_.modules.find_global(
        *modules_[wanted.modules.at(global.module)].found, global.name, global.device);
    if (!found) fail("its module has no global {}", in_quotes(global.name));
    stage.globals.push_back(found->address);
  }
}

bool early_code::uses(const needs& wanted, void* module_or_library) const {
  return std::ranges::any_of(wanted.modules, [&](std::uint32_t number) {
    return modules_[number].found && modules_[number].found->handle == module_or_library;
  });
}

void early_code::forget(void* module_or_library) {
  for (module_need& need : modules_) {
    if (need.found && (module_or_library == nullptr || need.found->handle == module_or_library))
      need.found.reset();
  }
  for (kernel_need& need : kernels_) {
    if (!modules_[need.module].found) need.found = {};
  }
}

void early_code::unload_unclaimed() {
  forget(nullptr);
  const std::unique_lock alone(loading_, std::chrono::system_clock::now() + longest_wait);
  if (!alone) return;
  const std::lock_guard lock(adopted_mutex_);
  std::erase_if(loaded_, [&](const module_pointer& module) {
    if (adopted_.contains(module->handle)) return false;
    try {
      // One that went with its context is no longer in the table.
      if (process_.modules.by_handle(module->handle) == module) process_.modules.unload(module);
    } catch (const error&) {
      return false;  // a library outlives contexts, and still needs its image
    }
    return true;
  });
}

}  // namespace medusa
