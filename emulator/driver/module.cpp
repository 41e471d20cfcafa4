#include "emulator/driver/module.hpp"

#include <algorithm>
#include <cstring>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/image.hpp"
#include "emulator/driver/stream.hpp"

namespace medusa::emulator {
namespace {

using shared_code = std::shared_ptr<const ptx::module>;

struct loaded_module : object_of<object_kind::module, CUmodule> {
  void on_retire() override {
    placed->unloaded = true;
    for (const auto& one : functions) retire(one->id);
    for (const std::uint64_t address : own_variables) addresses().remove(address);
  }

  std::shared_ptr<placed_code> placed = std::make_shared<placed_code>();
  std::vector<std::shared_ptr<function>> functions;
  std::vector<std::uint64_t> own_variables;
};

struct library : object_of<object_kind::library, CUlibrary> {
  void on_retire() override {
    for (CUmodule one : modules) retire(reinterpret_cast<std::uint64_t>(one));
    for (const auto& one : kernels) retire(one->id);
    for (const auto& [index, address] : managed_variables) addresses().remove(address);
  }

  // Until first use, a library has its PTX, or only the image if the program promised to keep that.
  const void* preserved_image = nullptr;
  std::string text;
  shared_code code;
  std::vector<std::shared_ptr<kernel>> kernels;
  std::vector<CUmodule> modules;
  std::map<std::size_t, std::uint64_t> managed_variables;  // one copy for all contexts
};

struct link_state : object_of<object_kind::link, CUlinkState> {
  std::vector<std::string> inputs;
  std::string output;
};

shared_code parse(std::string text) {
  try {
    shared_code code = ptx::module::parse(std::move(text));
    if (code->target() <= static_cast<unsigned>(settings().architecture)) return code;
    fail_aloud(CUDA_ERROR_INVALID_PTX,
               "the PTX is for sm_" + std::to_string(code->target()) + ", which is newer than the device");
  } catch (const ptx::fault& error) {
    fail_aloud(CUDA_ERROR_INVALID_PTX, std::string("cannot load PTX: ") + error.what());
  }
}

// There is no compiler to tune, but callers read the logs.
void clear_logs(unsigned count, const CUjit_option* options, void* const* values) {
  require(count == 0 || (options != nullptr && values != nullptr), "the options are null");
  const auto value_of = [&](CUjit_option wanted) {
    const CUjit_option* found = std::find(options, options + count, wanted);
    return found == options + count ? nullptr : values[found - options];
  };
  for (const auto& [buffer, size] :
       {std::pair(CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES),
        std::pair(CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)}) {
    if (value_of(size) != nullptr) set_if_given(static_cast<char*>(value_of(buffer)), '\0');
  }
}

std::uint64_t place_variable(const ptx::variable_info& variable, const std::shared_ptr<context>& owner) {
  const std::size_t size = std::max<std::size_t>(variable.size, 1);
  mapping& added =
      variable.managed
          ? allocate_on_host(memory_kind::managed, size, nullptr)
          : addresses().add({memory_kind::variable, size,
                             physical_memory::on_device(owner->device, size, false), owner, owner->device});
  added.freeable = false;
  return added.begin;
}

void place_variables(loaded_module& into, library* source) {
  placed_code& placed = *into.placed;
  std::vector<std::size_t> fresh;
  for (const ptx::variable_info& variable : placed.code->variables()) {
    const std::size_t index = placed.variables.size();
    const bool shared = variable.managed && source != nullptr;
    if (shared && source->managed_variables.contains(index)) {
      placed.variables.push_back(source->managed_variables[index]);
      continue;
    }
    placed.variables.push_back(place_variable(variable, into.owner));
    fresh.push_back(index);
    if (shared) {
      source->managed_variables[index] = placed.variables.back();
    } else {
      into.own_variables.push_back(placed.variables.back());
    }
  }
  for (const std::size_t index : fresh) {
    std::vector<std::byte> value = placed.code->initial_value(index, placed.variables);
    const mapping& variable = *addresses().starting_at(placed.variables[index]);
    value.resize(variable.size);
    std::memcpy(variable.memory->prepare(0, value.size(), true), value.data(), value.size());
  }
}

std::shared_ptr<loaded_module> load_module(const shared_code& code, const std::shared_ptr<context>& owner,
                                           library* source) {
  auto loaded = create<loaded_module>(owner);
  loaded->implicit = source != nullptr;
  loaded->placed->code = code;
  try {
    place_variables(*loaded, source);
  } catch (...) {
    retire(loaded->id);
    throw;
  }
  for (std::size_t index = 0; index < code->kernels().size(); ++index) {
    const auto& added = loaded->functions.emplace_back(create<function>(owner));
    added->home = loaded->handle();
    added->placed = loaded->placed;
    added->index = index;
    if (source != nullptr) added->origin = source->kernels[index];
  }
  return loaded;
}

std::shared_ptr<loaded_module> find_module(CUmodule handle) {
  const auto current = current_context();
  auto found = find<loaded_module>(handle);
  require(found->owner == current, "the module is another context's", CUDA_ERROR_INVALID_HANDLE);
  return found;
}

std::shared_ptr<library> parsed_library(CUlibrary handle) {
  auto found = find<library>(handle);
  if (found->code) return found;
  found->code = parse(found->preserved_image != nullptr ? extract_ptx(found->preserved_image) : found->text);
  found->text = std::string();
  for (std::size_t index = 0; index < found->code->kernels().size(); ++index) {
    const auto& added = found->kernels.emplace_back(create<kernel>());
    added->home = handle;
    added->code = found->code;
    added->index = index;
  }
  return found;
}

std::shared_ptr<loaded_module> module_in(CUlibrary handle, const std::shared_ptr<context>& owner) {
  const auto source = parsed_library(handle);
  for (CUmodule one : source->modules) {
    auto loaded = find_if_live<loaded_module>(one);
    if (loaded && loaded->owner == owner) return loaded;
  }
  auto loaded = load_module(source->code, owner, source.get());
  source->modules.push_back(loaded->handle());
  return loaded;
}

template <class Named>
std::size_t index_of(const std::vector<Named>& all, const char* name) {
  const std::string_view wanted = &given(name);
  const auto found =
      std::find_if(all.begin(), all.end(), [&](const Named& one) { return one.name == wanted; });
  require(found != all.end(), "the image has nothing of that name", CUDA_ERROR_NOT_FOUND);
  return found - all.begin();
}

const ptx::variable_info& get_variable(CUdeviceptr* address, std::size_t* size, const placed_code& placed,
                                       const char* name) {
  require(address != nullptr || size != nullptr, "both outputs are null");
  const std::size_t index = index_of(placed.code->variables(), name);
  set_if_given(address, placed.variables[index]);
  set_if_given(size, placed.code->variables()[index].size);
  return placed.code->variables()[index];
}

template <class Handle, class Object>
void enumerate(Handle* handles, unsigned capacity, const std::vector<std::shared_ptr<Object>>& all) {
  require(handles != nullptr, "the buffer is null");
  for (std::size_t at = 0; at < capacity && at < all.size(); ++at) handles[at] = all[at]->handle();
}

CUlibrary make_library(std::string text, const void* preserved_image) {
  const auto created = create<library>();
  created->text = std::move(text);
  created->preserved_image = preserved_image;
  return created->handle();
}

void add_link_input(CUlinkState handle, CUjitInputType type, const std::string& image) {
  const auto state = find<link_state>(handle);
  if (type > CU_JIT_INPUT_FATBINARY) not_emulated("linking objects, archives and NVVM");
  std::string text = extract_ptx(image);
  // Loading has no such check, since there PTX stands in for machine code.
  require(toolkit_series(text) <= settings().driver_version, "the driver is older than the image's toolkit",
          CUDA_ERROR_NO_BINARY_FOR_GPU);
  state->inputs.push_back(std::move(text));
}

}  // namespace

std::shared_ptr<function> function_in(const kernel& wanted, const std::shared_ptr<context>& owner) {
  auto found = module_in(wanted.home, owner)->functions[wanted.index];
  found->loaded = true;
  return found;
}

std::pair<std::shared_ptr<function>, bool> function_or_kernel(CUfunction handle,
                                                              const std::shared_ptr<context>& user) {
  if (auto found = find_if_live<function>(handle)) {
    require(found->owner == user, "the function is another context's", CUDA_ERROR_INVALID_HANDLE);
    found->loaded = true;
    return {std::move(found), false};
  }
  return {function_in(*find<kernel>(reinterpret_cast<CUkernel>(handle)), user), true};
}

namespace api {

void module_load_data(CUmodule* handle, const void* image) {
  const auto current = current_context();
  CUmodule& result = given(handle);
  result = load_module(parse(extract_ptx(image)), current, nullptr)->handle();
}

void module_load_data_ex(CUmodule* handle, const void* image, unsigned count, CUjit_option* options,
                         void** values) {
  clear_logs(count, options, values);
  module_load_data(handle, image);
}

void module_load_fat_binary(CUmodule* handle, const void* image) { module_load_data(handle, image); }

void module_load(CUmodule* handle, const char* path) {
  require_context();
  module_load_data(handle, extract_ptx(read_image_file(path)).c_str());
}

void module_unload(CUmodule handle) {
  const auto loaded = find_module(handle);
  require(!loaded->implicit, "a library's module goes with the library", CUDA_ERROR_NOT_PERMITTED);
  wait_until_idle(*loaded->owner);
  retire(loaded->id);
}

void module_get_loading_mode(CUmoduleLoadingMode* mode) { given(mode) = CU_MODULE_LAZY_LOADING; }

void module_get_function(CUfunction* handle, CUmodule home, const char* name) {
  const auto loaded = find_module(home);
  function& found = *loaded->functions[index_of(loaded->placed->code->kernels(), name)];
  given(handle) = found.handle();
  found.loaded = true;
}

void module_get_function_count(unsigned* count, CUmodule home) {
  given(count) = find_module(home)->functions.size();
}

void module_enumerate_functions(CUfunction* handles, unsigned capacity, CUmodule home) {
  enumerate(handles, capacity, find_module(home)->functions);
}

void module_get_global(CUdeviceptr* address, std::size_t* size, CUmodule home, const char* name) {
  get_variable(address, size, *find_module(home)->placed, name);
}

void library_load_data(CUlibrary* handle, const void* image, CUjit_option* jit_options, void** jit_values,
                       unsigned jit_count, CUlibraryOption* options, void** /*values*/, unsigned count) {
  CUlibrary& result = given(handle);
  require(image != nullptr && (count == 0 || options != nullptr), "a required pointer is null");
  clear_logs(jit_count, jit_options, jit_values);
  const bool preserved = std::count(options, options + count, CU_LIBRARY_BINARY_IS_PRESERVED) != 0;
  result = preserved ? make_library("", image) : make_library(extract_ptx(image), nullptr);
}

void library_load_from_file(CUlibrary* handle, const char* path, CUjit_option* jit_options, void** jit_values,
                            unsigned jit_count, CUlibraryOption* /*options*/, void** /*values*/,
                            unsigned /*count*/) {
  CUlibrary& result = given(handle);
  clear_logs(jit_count, jit_options, jit_values);
  result = make_library(extract_ptx(read_image_file(path)), nullptr);
}

void library_unload(CUlibrary handle) {
  const auto doomed = find<library>(handle);
  for (CUmodule one : std::vector(doomed->modules)) {
    if (const auto loaded = find_if_live<loaded_module>(one)) wait_until_idle(*loaded->owner);
  }
  retire(doomed->id);
}

void library_get_kernel(CUkernel* handle, CUlibrary home, const char* name) {
  const auto source = parsed_library(home);
  given(handle) = source->kernels[index_of(source->code->kernels(), name)]->handle();
}

void library_get_kernel_count(unsigned* count, CUlibrary home) {
  given(count) = parsed_library(home)->kernels.size();
}

void library_enumerate_kernels(CUkernel* handles, unsigned capacity, CUlibrary home) {
  enumerate(handles, capacity, parsed_library(home)->kernels);
}

void library_get_module(CUmodule* handle, CUlibrary home) {
  given(handle) = module_in(home, current_context())->handle();
}

void library_get_global(CUdeviceptr* address, std::size_t* size, CUlibrary home, const char* name) {
  get_variable(address, size, *module_in(home, current_context())->placed, name);
}

void library_get_managed(CUdeviceptr* address, std::size_t* size, CUlibrary home, const char* name) {
  require(get_variable(address, size, *module_in(home, current_context())->placed, name).managed,
          "the variable is not managed", CUDA_ERROR_NOT_FOUND);
}

void link_create(unsigned count, CUjit_option* options, void** values, CUlinkState* handle) {
  const auto current = current_context();
  CUlinkState& result = given(handle);
  clear_logs(count, options, values);
  result = create<link_state>(current)->handle();
}

void link_add_data(CUlinkState handle, CUjitInputType type, void* data, std::size_t size,
                   const char* /*name*/, unsigned count, CUjit_option* options, void** values) {
  clear_logs(count, options, values);
  add_link_input(handle, type, std::string(&given(static_cast<const char*>(data)), size));
}

void link_add_file(CUlinkState handle, CUjitInputType type, const char* path, unsigned count,
                   CUjit_option* options, void** values) {
  clear_logs(count, options, values);
  add_link_input(handle, type, read_image_file(path));
}

void link_complete(CUlinkState handle, void** image, std::size_t* size) {
  const auto state = find<link_state>(handle);
  require(!state->inputs.empty(), "there is nothing to link");
  const std::string linked = link_ptx(state->inputs);
  state->output = make_fatbin(linked, parse(linked)->target());
  given(image) = state->output.data();
  set_if_given(size, state->output.size());
}

void link_destroy(CUlinkState handle) { retire(find<link_state>(handle)->id); }

}  // namespace api
}  // namespace medusa::emulator
