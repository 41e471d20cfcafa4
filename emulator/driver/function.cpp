// What can be asked of a function or kernel, and set on it. The two keep separate attributes.

#include <algorithm>

#include "emulator/driver/device.hpp"
#include "emulator/driver/module.hpp"
#include "emulator/driver/quirks.hpp"

namespace medusa::emulator {
namespace {

int constant_bytes(const ptx::module& code) {
  std::size_t total = 0;
  for (const ptx::variable_info& variable : code.variables()) total += variable.constant ? variable.size : 0;
  return static_cast<int>(total);
}

int read_attribute(CUfunction_attribute attribute, const ptx::module& code, const ptx::kernel_info& info,
                   const function_settings& chosen) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return static_cast<int>(info.max_threads);
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return static_cast<int>(info.static_shared_bytes);
    case CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES: return constant_bytes(code);
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: return static_cast<int>(info.local_bytes);
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return 32;  // few enough never to limit occupancy
    case CU_FUNC_ATTRIBUTE_PTX_VERSION: return static_cast<int>(code.target());
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return settings().architecture;
    case CU_FUNC_ATTRIBUTE_CACHE_MODE_CA: return 0;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return dynamic_shared_limit(info, chosen);
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: return chosen.carveout;
    case CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET: return info.required_cluster[0] != 0 ? 1 : 0;
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH:
      return static_cast<int>(
          required_cluster(info, chosen)[attribute - CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH]);
    case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: return chosen.non_portable_clusters;
    case CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE: return chosen.cluster_policy;
    default: fail(CUDA_ERROR_INVALID_VALUE, "no such function attribute");
  }
}

void write_attribute(CUfunction_attribute attribute, int value, const ptx::kernel_info& info,
                     function_settings& chosen) {
  const auto between = [&](int least, int most) {
    require(value >= least && value <= most, "the value is out of range");
    return value;
  };
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      chosen.max_dynamic_shared_bytes =
          between(0, max_shared_bytes() - static_cast<int>(info.static_shared_bytes));
      break;
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: chosen.carveout = between(-1, 100); break;
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH:
      require(info.required_cluster[0] == 0, "the cluster size was set at compile time",
              CUDA_ERROR_NOT_PERMITTED);
      chosen.required_cluster[attribute - CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH] = between(0, 16);
      break;
    case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
      chosen.non_portable_clusters = between(0, 1);
      break;
    case CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
      chosen.cluster_policy = between(0, CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING);
      break;
    default: fail(CUDA_ERROR_INVALID_VALUE, "the attribute cannot be set");
  }
}

void get_parameter(const ptx::kernel_info& info, std::size_t index, std::size_t* offset, std::size_t* size) {
  require(index < info.parameters.size(), "the kernel has no such parameter");
  given(offset) = info.parameters[index].offset;
  set_if_given(size, info.parameters[index].size);
}

std::shared_ptr<function> function_of_current_context(CUfunction handle) {
  const auto current = current_context();
  auto found = find<function>(handle);
  require(found->owner == current, "the function is another context's", CUDA_ERROR_INVALID_HANDLE);
  return found;
}

CUfunc_cache checked(CUfunc_cache config) {
  require(config <= CU_FUNC_CACHE_PREFER_EQUAL, "no such cache configuration");
  return config;
}

}  // namespace

function_settings function::settings_for(bool through_kernel) const {
  const bool inherits = origin && has(quirk::function_inherits);
  if (!through_kernel && !inherits) return settings;
  function_settings chosen = origin->settings[owner->device];
  // What was set on the function overrides its kernel's value, whichever came first.
  for (const auto& [attribute, value] : own_attributes) {
    if (inherits || attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
      write_attribute(attribute, value, info(), chosen);
  }
  return chosen;
}

int dynamic_shared_limit(const ptx::kernel_info& info, const function_settings& chosen) {
  return chosen.max_dynamic_shared_bytes.value_or(
      std::max(0, default_shared_bytes - static_cast<int>(info.static_shared_bytes)));
}

dimensions required_cluster(const ptx::kernel_info& info, const function_settings& chosen) {
  return info.required_cluster[0] != 0 ? info.required_cluster : chosen.required_cluster;
}

int blocks_that_fit(const ptx::kernel_info& info, int threads, std::size_t dynamic_shared_bytes) {
  require(threads > 0, "the block is empty");
  if (static_cast<unsigned>(threads) > info.max_threads) return 0;
  const std::size_t shared = info.static_shared_bytes + dynamic_shared_bytes + reserved_shared_bytes;
  return std::min({blocks_per_multiprocessor, threads_per_multiprocessor / ((threads + 31) / 32 * 32),
                   static_cast<int>((max_shared_bytes() + reserved_shared_bytes) / shared)});
}

namespace api {

void func_get_name(const char** name, CUfunction handle) {
  given(name) = find<function>(handle)->info().name.c_str();
}
void func_get_module(CUmodule* home, CUfunction handle) { given(home) = find<function>(handle)->home; }
void func_load(CUfunction handle) { function_of_current_context(handle)->loaded = true; }

void func_is_loaded(CUfunctionLoadingState* state, CUfunction handle) {
  given(state) =
      find<function>(handle)->loaded ? CU_FUNCTION_LOADING_STATE_LOADED : CU_FUNCTION_LOADING_STATE_UNLOADED;
}

void func_get_param_info(CUfunction handle, std::size_t index, std::size_t* offset, std::size_t* size) {
  get_parameter(find<function>(handle)->info(), index, offset, size);
}

void func_get_attribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
  const auto found = find<function>(handle);
  given(value) = read_attribute(attribute, *found->placed->code, found->info(), found->settings_for(false));
}

void func_set_attribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  const auto found = function_of_current_context(handle);
  write_attribute(attribute, value, found->info(), found->settings);
  found->own_attributes[attribute] = value;
}

void func_set_cache_config(CUfunction handle, CUfunc_cache config) {
  function_of_current_context(handle)->settings.cache_config = checked(config);
}

void kernel_get_name(const char** name, CUkernel handle) {
  given(name) = find<kernel>(handle)->info().name.c_str();
}
void kernel_get_library(CUlibrary* home, CUkernel handle) { given(home) = find<kernel>(handle)->home; }

void kernel_get_function(CUfunction* result, CUkernel handle) {
  given(result) = function_in(*find<kernel>(handle), current_context())->handle();
}

void kernel_get_param_info(CUkernel handle, std::size_t index, std::size_t* offset, std::size_t* size) {
  get_parameter(find<kernel>(handle)->info(), index, offset, size);
}

void kernel_get_attribute(int* value, CUfunction_attribute attribute, CUkernel handle, CUdevice device) {
  const auto found = find<kernel>(handle);
  given(value) =
      read_attribute(attribute, *found->code, found->info(), found->settings[checked_device(device)]);
}

void kernel_set_attribute(CUfunction_attribute attribute, int value, CUkernel handle, CUdevice device) {
  const auto found = find<kernel>(handle);
  write_attribute(attribute, value, found->info(), found->settings[checked_device(device)]);
}

void kernel_set_cache_config(CUkernel handle, CUfunc_cache config, CUdevice device) {
  find<kernel>(handle)->settings[checked_device(device)].cache_config = checked(config);
}

void occupancy_max_active_blocks_per_multiprocessor_with_flags(int* blocks, CUfunction handle, int threads,
                                                               std::size_t shared_bytes, unsigned flags) {
  const auto [found, through_kernel] = function_or_kernel(handle, current_context());
  require(flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE, "unknown flags");
  const auto limit =
      static_cast<std::size_t>(dynamic_shared_limit(found->info(), found->settings_for(through_kernel)));
  given(blocks) = shared_bytes > limit ? 0 : blocks_that_fit(found->info(), threads, shared_bytes);
}

void occupancy_max_active_blocks_per_multiprocessor(int* blocks, CUfunction handle, int threads,
                                                    std::size_t shared_bytes) {
  occupancy_max_active_blocks_per_multiprocessor_with_flags(blocks, handle, threads, shared_bytes, 0);
}

void occupancy_max_potential_block_size(int* grid, int* block, CUfunction handle,
                                        CUoccupancyB2DSize shared_bytes_for, std::size_t shared_bytes,
                                        int limit) {
  const auto found = function_or_kernel(handle, current_context()).first;
  const int most = static_cast<int>(found->info().max_threads);
  given(grid) = given(block) = 0;
  const driver_unlock unlocked;  // the callback is the program's
  for (int threads = limit > 0 ? std::min(limit, most) : most; threads > 0; threads -= 32) {
    const int blocks =
        multiprocessors *
        blocks_that_fit(found->info(), threads,
                        shared_bytes_for != nullptr ? shared_bytes_for(threads) : shared_bytes);
    if (blocks * threads <= *grid * *block) continue;
    *grid = blocks;
    *block = threads;
  }
}

}  // namespace api
}  // namespace medusa::emulator
