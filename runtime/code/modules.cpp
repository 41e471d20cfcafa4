#include "runtime/code/modules.hpp"

#include <algorithm>

#include "runtime/code/global_copies.hpp"
#include "support/file.hpp"
#include "support/scope_exit.hpp"

namespace medusa {
namespace {

std::uint64_t size_of(const image_view& image) {
  std::uint64_t size = 0;
  for (const std::string_view part : image.parts) size += part.size();
  return size;
}

digest digest_of(const image_view& image) {
  digest whole;
  for (const std::string_view part : image.parts) whole = chain(whole, part);
  return whole;
}

// If the image is in a file, the view points into `contents`, which receives the file's bytes.
image_view view_of(const load_request& request, std::string& contents) {
  if (request.file.empty()) return view_image(request.image);
  contents = read_whole_file(request.file);
  return {0, {measure_image(contents)}};
}

// Returns the shared object whose read-only data holds the whole image, if there is one.
std::optional<loaded_object> holder_of(const image_view& image) {
  std::optional<loaded_object> holder = object_at(image.parts.front().data());
  if (holder && holder->writable) return std::nullopt;
  return holder;
}

void* load_image(const module_record& record, const void* image) {
  std::vector<CUjit_option> options;
  std::vector<void*> values;
  for (const jit_option& one : record.options) {
    options.push_back(static_cast<CUjit_option>(one.option));
    values.push_back(pointer_to(one.value));
  }
  CUmodule module = nullptr;
  CUlibrary library = nullptr;
  CUlibraryOption preserved = CU_LIBRARY_BINARY_IS_PRESERVED;
  void* yes = pointer_to(1);
  switch (record.call) {
    case load_call::module_data: MEDUSA_CUDA(cuModuleLoadData, &module, image); break;
    case load_call::module_data_with_options:
      MEDUSA_CUDA(cuModuleLoadDataEx, &module, image, options.size(), options.data(), values.data());
      break;
    case load_call::module_fatbin: MEDUSA_CUDA(cuModuleLoadFatBinary, &module, image); break;
    case load_call::library_data:
      MEDUSA_CUDA(cuLibraryLoadData, &library, image, options.data(), values.data(), options.size(),
                  &preserved, &yes, 1);
      return library;
  }
  return module;
}

void unload_image(const loaded_module& module) {
  if (module.is_library()) {
    MEDUSA_CLEAN(cuLibraryUnload, static_cast<CUlibrary>(module.handle));
  } else {
    MEDUSA_CLEAN(cuModuleUnload, static_cast<CUmodule>(module.handle));
  }
}

// Only such an image can be known by its kernels' names. A file holds any other, or the archive does.
bool is_generated_outside_stages(const loaded_module& module) {
  return module.is_from_heap && module.stage_id == 0;
}

std::set<std::string> kernel_names(CUlibrary library) {
  unsigned count = 0;
  MEDUSA_CUDA(cuLibraryGetKernelCount, &count, library);
  std::vector<CUkernel> kernels(count);
  if (count != 0) MEDUSA_CUDA(cuLibraryEnumerateKernels, kernels.data(), count, library);
  std::set<std::string> names;
  for (CUkernel kernel : kernels) {
    const char* name = nullptr;
    MEDUSA_CUDA(cuKernelGetName, &name, kernel);
    names.emplace(name);
  }
  return names;
}

std::set<std::string> kernel_names(CUmodule module, CUcontext context) {
  const context_scope scope(context);
  unsigned count = 0;
  MEDUSA_CUDA(cuModuleGetFunctionCount, &count, module);
  std::vector<CUfunction> functions(count);
  if (count != 0) MEDUSA_CUDA(cuModuleEnumerateFunctions, functions.data(), count, module);
  std::set<std::string> names;
  for (CUfunction function : functions) {
    const char* name = nullptr;
    MEDUSA_CUDA(cuFuncGetName, &name, function);
    names.emplace(name);
  }
  return names;
}

}  // namespace

void module_table::expect_images(const std::vector<module_record>& earlier) {
  const std::lock_guard lock(mutex_);
  for (const module_record& record : earlier) expected_images_.insert(record.image);
}

void module_table::add(void* handle, const load_request& request) {
  auto module = std::make_shared<loaded_module>();
  module->handle = handle;
  module->call = request.call;
  module->options = request.options;
  module->has_host_options = request.has_host_options;
  module->stage_id = request.stage_id;
  if (!module->is_library()) {
    const std::optional<std::uint32_t> device = devices_.current();
    if (!device) return;
    module->device = *device;
    module->first_use = request.stage_id;
  }

  std::string contents;
  const image_view image = view_of(request, contents);
  module->image_size = size_of(image);
  module->holder = holder_of(image);
  if (module->holder) {
    module->in_holder = image;
    module->files.push_back(module->holder->path);
  } else {
    module->image = digest_of(image);
    module->is_from_heap = request.file.empty();
    if (keeps_images_) {
      module->copy = std::make_shared<owned_image>(
          image.wrapper_version, std::vector<std::string>(image.parts.begin(), image.parts.end()));
    }
    // Outside a stage the program reads the file again itself, wherever it is by then.
    if (!request.file.empty() && request.stage_id != 0) module->files.push_back(request.file);
  }
  if (const auto caller = object_at(request.caller)) module->files.push_back(caller->path);
  module->origin =
      file_name(request.file.empty() && !module->files.empty() ? module->files.front() : request.file);

  const std::lock_guard lock(mutex_);
  modules_.push_back(std::move(module));
  ++version_;
}

void* module_table::adopt(const load_request& request) {
  const bool wants_library = request.call == load_call::library_data;
  const auto is_candidate = [&](const module_pointer& module) {
    return module->archived_copy && !module->program_has_it && !module->is_retired &&
           module->is_library() == wants_library && module->options == request.options &&
           !request.has_host_options;
  };
  const std::lock_guard lock(mutex_);
  if (std::ranges::none_of(modules_, is_candidate)) return nullptr;

  const std::optional<std::uint32_t> device = wants_library ? 0 : devices_.known_context(current_context());
  std::string contents;
  const image_view image = view_of(request, contents);
  for (const module_pointer& module : modules_) {
    if (!is_candidate(module) || module->device != device || module->image_size != size_of(image)) continue;
    if (module->image != digest_of(image)) continue;
    module->program_has_it = true;
    return module->handle;
  }
  return nullptr;
}

bool module_table::release(void* handle) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(modules_, handle, &loaded_module::handle);
  if (found == modules_.end()) return true;
  ++version_;
  if (!(*found)->graphs_need_it) {
    modules_.erase(found);
    return true;
  }
  // Its globals and attributes may have changed, so it no longer counts as a copy of its image.
  (*found)->is_retired = true;
  return false;
}

void module_table::forget_context(std::uint32_t device) {
  const std::lock_guard lock(mutex_);
  ++version_;
  std::erase_if(modules_, [&](const module_pointer& module) {
    return !module->is_library() && module->device == device;
  });
}

module_pointer module_table::by_handle(void* handle) const {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(modules_, handle, &loaded_module::handle);
  return found == modules_.end() ? nullptr : *found;
}

module_pointer module_table::owner_of(void* handle) const {
  if (module_pointer module = by_handle(handle)) return module;
  const std::optional<library_part> part = library_of(handle);
  return part ? by_handle(part->library) : nullptr;
}

void module_table::note_library_part(void* handle, const library_part& part) {
  const std::lock_guard lock(mutex_);
  parts_[handle] = part;
}

std::optional<library_part> module_table::library_of(void* handle) const {
  const std::lock_guard lock(mutex_);
  const auto found = parts_.find(handle);
  return found == parts_.end() ? std::nullopt : std::optional(found->second);
}

void module_table::note_use(void* module_or_library, std::uint32_t stage_id) {
  const module_pointer module = by_handle(module_or_library);
  const std::lock_guard lock(mutex_);
  if (module && !module->first_use) module->first_use = stage_id;
}

void module_table::note_configured(CUfunction function, CUkernel kernel, CUdevice ordinal) {
  CUmodule holder = nullptr;
  CUlibrary library = nullptr;
  const char* name = nullptr;
  module_pointer module;
  if (function != nullptr && MEDUSA_TRY(cuFuncGetModule, &holder, function) == CUDA_SUCCESS) {
    module = owner_of(holder);
    if (!module) module = owner_of(function);
    MEDUSA_TRY(cuFuncGetName, &name, function);
  } else if (kernel != nullptr && MEDUSA_TRY(cuKernelGetLibrary, &library, kernel) == CUDA_SUCCESS) {
    module = by_handle(library);
    MEDUSA_TRY(cuKernelGetName, &name, kernel);
  }
  const std::lock_guard lock(mutex_);
  if (module && name != nullptr) module->configured.emplace(name, ordinal, library != nullptr);
}

std::vector<module_pointer> module_table::in_use() const {
  const std::lock_guard lock(mutex_);
  std::vector<module_pointer> used;
  std::ranges::copy_if(modules_, std::back_inserter(used), [](const module_pointer& module) {
    return !module->is_retired && (module->first_use || module->archived_copy || module->graphs_need_it);
  });
  return used;
}

std::vector<module_pointer> module_table::first_used_in(std::uint32_t stage_id) const {
  const std::lock_guard lock(mutex_);
  std::vector<module_pointer> used;
  std::ranges::copy_if(modules_, std::back_inserter(used),
                       [&](const module_pointer& module) { return module->first_use == stage_id; });
  return used;
}

bool module_table::is_first_used_in(const loaded_module& module, std::uint32_t stage_id) const {
  const std::lock_guard lock(mutex_);
  return module.first_use == stage_id;
}

std::vector<configured_kernel> module_table::configured_kernels() const {
  const std::lock_guard lock(mutex_);
  std::vector<configured_kernel> kernels;
  for (const module_pointer& module : modules_) {
    for (const auto& [name, ordinal, is_library_kernel] : module->configured) {
      const std::optional<std::uint32_t> device = devices_.known_ordinal(ordinal);
      if (!module->is_retired && device && devices_.has_context(*device))
        kernels.push_back({module, name, *device, is_library_kernel});
    }
  }
  return kernels;
}

image_view module_table::image_of(const loaded_module& module) const {
  if (module.copy) return module.copy->view();
  const std::optional<loaded_object> holder = module.holder ? holder_of(module.in_holder) : std::nullopt;
  if (!holder || holder->base != module.holder->base || holder->path != module.holder->path) return {};
  return module.in_holder;
}

bool module_table::has_image(loaded_module& module, const module_record& record) const {
  if (module.is_retired || module.device != record.device ||
      module.is_library() != (record.call == load_call::library_data) || module.options != record.options) {
    return false;
  }
  if (is_known_by_names(record)) return module.names == record.image;
  if (module.image_size != record.image_size) return false;
  if (!module.image) module.image = digest_of(image_of(module));
  return module.image == record.image;
}

// A generator may give different kernels one name. The order of loading is then all that tells their images
// apart, and another start may load them in another order.
bool module_table::is_ambiguous(const module_record& record) const {
  if (!is_known_by_names(record)) return false;
  std::set<std::optional<digest>> images;
  for (const module_pointer& module : modules_) {
    if (has_image(*module, record)) images.insert(module->image);
  }
  return images.size() > 1;
}

// An image that a stage has loaded too is in the archive, and is known by its bytes there.
bool module_table::differs_between_starts(const module_pointer& module) {
  const std::lock_guard lock(mutex_);
  const auto is_stages_copy = [&](const module_pointer& other) {
    return other->stage_id != 0 && other->image_size == module->image_size &&
           (!other->image || other->image == module->image);
  };
  return !expected_images_.empty() && is_generated_outside_stages(*module) &&
         !expected_images_.contains(module->image.value_or(digest{})) &&
         std::ranges::none_of(modules_, is_stages_copy);
}

// The driver may load code to answer, so it is asked without the lock.
void module_table::read_kernel_names(const std::string& origin) {
  std::unique_lock lock(mutex_);
  std::vector<module_pointer> unread;
  std::ranges::copy_if(modules_, std::back_inserter(unread), [&](const module_pointer& module) {
    return is_generated_outside_stages(*module) && module->origin == origin && !module->names;
  });
  for (const module_pointer& module : unread) {
    lock.unlock();
    digest names = digest_of(origin);
    for (const std::string& name : module->is_library() ? kernel_names(static_cast<CUlibrary>(module->handle))
                                                        : kernel_names(static_cast<CUmodule>(module->handle),
                                                                       devices_.context(module->device)))
      names = chain(names, name);
    lock.lock();
    module->names = names;
  }
}

module_pointer module_table::find(const module_record& record) {
  if (is_known_by_names(record)) read_kernel_names(record.origin);
  const std::lock_guard lock(mutex_);
  if (is_ambiguous(record)) return nullptr;
  std::vector<module_pointer> copies;
  for (const module_pointer& module : modules_) {
    if (!has_image(*module, record)) continue;
    if (module->archived_copy == record.copy) return module;
    copies.push_back(module);
  }
  return record.copy < copies.size() && !copies[record.copy]->archived_copy ? copies[record.copy] : nullptr;
}

module_record module_table::describe(const module_pointer& module) {
  const bool differs = differs_between_starts(module);
  if (differs) read_kernel_names(module->origin);
  const std::lock_guard lock(mutex_);
  if (!module->image) module->image = digest_of(image_of(*module));
  module_record record{.image = *module->image,
                       .image_size = module->image_size,
                       .call = module->call,
                       .options = module->options,
                       .device = module->device};
  record.origin = module->origin;
  if (differs && module->names) {
    module_record by_names = record;
    by_names.image = *module->names;
    by_names.image_size = 0;
    if (!is_ambiguous(by_names)) record = std::move(by_names);
  }
  for (const module_pointer& older : modules_) {
    if (older == module) break;
    if (has_image(*older, record)) ++record.copy;
  }
  return record;
}

module_pointer module_table::load(const module_record& record, std::shared_ptr<owned_image> image) {
  auto module = std::make_shared<loaded_module>();
  module->call = record.call;
  module->options = record.options;
  module->device = record.device;
  module->image_size = record.image_size;
  module->image = record.image;
  module->copy = std::move(image);
  module->archived_copy = record.copy;
  module->program_has_it = false;
  {
    const context_scope scope(devices_.context(record.device));
    module->handle = load_image(record, module->copy->for_driver());
  }
  const std::lock_guard lock(mutex_);
  modules_.push_back(module);
  ++version_;
  return module;
}

void module_table::unload(const module_pointer& module) {
  {
    const std::lock_guard lock(mutex_);
    if (module->program_has_it) {  // another thread has adopted it, and its image has to outlive it
      module->graphs_need_it = true;
      return;
    }
    std::erase(modules_, module);
    ++version_;
  }
  const context_scope scope(devices_.context(module->device));
  unload_image(*module);
}

void module_table::keep_for_graphs(const module_pointer& module) {
  const std::lock_guard lock(mutex_);
  module->graphs_need_it = true;
}

std::optional<range> module_table::find_global(const loaded_module& module, const std::string& name,
                                               std::uint32_t device) const {
  const context_scope scope(devices_.context(device));
  CUdeviceptr address = 0;
  std::size_t size = 0;
  const CUresult status = module.is_library()
                              ? MEDUSA_TRY(cuLibraryGetGlobal, &address, &size,
                                           static_cast<CUlibrary>(module.handle), name.c_str())
                              : MEDUSA_TRY(cuModuleGetGlobal, &address, &size,
                                           static_cast<CUmodule>(module.handle), name.c_str());
  if (status == CUDA_ERROR_NOT_FOUND) return std::nullopt;
  check_status(module.is_library() ? "cuLibraryGetGlobal" : "cuModuleGetGlobal", status);
  return range{address, size};
}

std::vector<global_variable> module_table::globals(const loaded_module& module, std::uint32_t device) const {
  std::vector<global_variable> found;
  for (const std::string_view part : image_of(module).parts) {
    for (std::string& name : global_names(part)) {
      if (const auto addresses = find_global(module, name, device))
        found.push_back({std::move(name), *addresses});
    }
  }
  return found;
}

bool module_table::has_globals(const loaded_module& module) const {
  return std::ranges::any_of(image_of(module).parts,
                             [](std::string_view part) { return !global_names(part).empty(); });
}

std::vector<range> module_table::changes_to_globals(const module_pointer& module, std::uint32_t device,
                                                    const std::function<bool(std::uint64_t)>& is_data) {
  const std::vector<global_variable> variables = globals(*module, device);
  if (variables.empty()) return {};
  const image_view view = image_of(*module);
  const owned_image image(view.wrapper_version, {view.parts.begin(), view.parts.end()});
  const context_scope scope(devices_.context(device));
  loaded_module fresh;
  fresh.call = module->call;
  fresh.handle = load_image(describe(module), image.for_driver());
  const scope_exit unload([&] { unload_image(fresh); });

  global_copies copies;
  for (const auto& [name, addresses] : variables)
    copies.add(find_global(fresh, name, device).value(), addresses);
  std::vector<range> changes;
  for (const auto& [in_fresh, own] : copies.all()) {
    for (const range& part :
         copies.changes(own, devices_.read(device, in_fresh), devices_.read(device, own), is_data))
      changes.push_back(part);
  }
  return changes;
}

bool module_table::would_be_adopted(const module_pointer& module) {
  const auto is_like = [&](const module_pointer& older) {
    return older->stage_id != 0 && older->image_size == module->image_size;
  };
  if (const std::lock_guard lock(mutex_); module->stage_id != 0 || std::ranges::none_of(modules_, is_like))
    return false;
  const module_record record = describe(module);
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(
             modules_,
             [&](const module_pointer& older) { return is_like(older) && has_image(*older, record); }) &&
         has_globals(*module);
}

}  // namespace medusa
