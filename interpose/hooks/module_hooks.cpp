#include "interpose/hooks/module_hooks.hpp"

#include "interpose/hooks/hook_state.hpp"
#include "interpose/hooks/side_effect_hooks.hpp"
#include "runtime/graphs/live_nodes.hpp"

namespace medusa {
namespace {

// Keeps the JIT options that affect the code. Call it before the driver's call, which overwrites some values.
void read_options(load_request& request, unsigned count, const CUjit_option* options, void* const* values) {
  for (unsigned i = 0; options != nullptr && values != nullptr && i < count; ++i) {
    switch (options[i]) {
      case CU_JIT_WALL_TIME:
      case CU_JIT_INFO_LOG_BUFFER:
      case CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES:
      case CU_JIT_ERROR_LOG_BUFFER:
      case CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES:
      case CU_JIT_LOG_VERBOSE: break;
      case CU_JIT_GLOBAL_SYMBOL_NAMES:
      case CU_JIT_GLOBAL_SYMBOL_ADDRESSES:
      case CU_JIT_REFERENCED_KERNEL_NAMES:
      case CU_JIT_REFERENCED_VARIABLE_NAMES: request.has_host_options = true; break;
      default:
        request.has_host_options |= options[i] >= CU_JIT_NUM_OPTIONS;
        request.options.push_back({options[i], address_of(values[i]) & UINT32_MAX});
    }
  }
}

void read_library_options(load_request& request, unsigned count, const CUlibraryOption* options,
                          void* const* values) {
  for (unsigned i = 0; options != nullptr && values != nullptr && i < count; ++i) {
    if (options[i] == CU_LIBRARY_BINARY_IS_PRESERVED) continue;
    const auto* table = static_cast<const CUlibraryHostUniversalFunctionAndDataTable*>(values[i]);
    const bool is_empty_table = options[i] == CU_LIBRARY_HOST_UNIVERSAL_FUNCTION_AND_DATA_TABLE &&
                                (table == nullptr || table->functionWindowSize + table->dataWindowSize == 0);
    request.has_host_options |= !is_empty_table;
  }
}

// If Medusa cannot read an image, the driver judges it, and a stage that needs it says why it cannot be
// saved.
template <typename Handle>
CUresult adopt_or_load(Handle* handle, const load_request& request, const driver_call& call) {
  session& medusa = the_session();
  try {
    if (void* adopted = process().modules.adopt(request)) {
      medusa.note_module_adopted(adopted);
      *handle = static_cast<Handle>(adopted);
      return CUDA_SUCCESS;
    }
  } catch (const error&) {  // NOLINT(bugprone-empty-catch)
  }
  const CUresult status = call();
  try {
    if (status == CUDA_SUCCESS && !is_called_by_nccl(request.caller))
      medusa.note_module_loaded(*handle, request);
  } catch (const error&) {  // NOLINT(bugprone-empty-catch)
  }
  return status;
}

template <typename Handle>
CUresult load(const call_site& site, Handle* handle, load_request request, const driver_call& call) {
  if (handle == nullptr || (request.image == nullptr && request.file.empty())) return call();
  request.caller = site.caller;
  request.stage_id = current_stage_id();
  return the_session().load_module([&] { return adopt_or_load(handle, request, call); });
}

CUresult note_cache_config(CUresult status, const void* owner, CUdevice ordinal, CUfunc_cache config) {
  process().modules.note_attribute_set();
  if (status == CUDA_SUCCESS) the_session().note_cache_config_set(owner, ordinal, config);
  return status;
}

CUresult note_use(CUresult status, void* module_or_library) {
  if (status == CUDA_SUCCESS) process().modules.note_use(module_or_library, current_stage_id());
  return status;
}

}  // namespace

CUresult on_load_module_file(const original<PFN_cuModuleLoad_v2000>& real, CUmodule* module,
                             const char* path) {
  return load(real, module, {.file = path != nullptr ? path : ""}, [&] { return real.call(module, path); });
}

CUresult on_load_module(const original<PFN_cuModuleLoadData_v2000>& real, CUmodule* module,
                        const void* image) {
  return load(real, module, {load_call::module_data, image}, [&] { return real.call(module, image); });
}

CUresult on_load_fatbin(const original<PFN_cuModuleLoadFatBinary_v2000>& real, CUmodule* module,
                        const void* image) {
  return load(real, module, {load_call::module_fatbin, image}, [&] { return real.call(module, image); });
}

CUresult on_load_module_with_options(const original<PFN_cuModuleLoadDataEx_v2010>& real, CUmodule* module,
                                     const void* image, unsigned count, CUjit_option* options,
                                     void** values) {
  load_request request{load_call::module_data_with_options, image};
  read_options(request, count, options, values);
  return load(real, module, request, [&] { return real.call(module, image, count, options, values); });
}

CUresult on_load_library(const original<PFN_cuLibraryLoadData_v12000>& real, CUlibrary* library,
                         const void* image, CUjit_option* options, void** values, unsigned count,
                         CUlibraryOption* library_options, void** library_values, unsigned library_count) {
  load_request request{load_call::library_data, image};
  read_options(request, count, options, values);
  read_library_options(request, library_count, library_options, library_values);
  return load(real, library, request, [&] {
    return real.call(library, image, options, values, count, library_options, library_values, library_count);
  });
}

CUresult on_load_library(const original<PFN_cuLibraryLoadFromFile_v12000>& real, CUlibrary* library,
                         const char* path, CUjit_option* options, void** values, unsigned count,
                         CUlibraryOption* library_options, void** library_values, unsigned library_count) {
  load_request request{.call = load_call::library_data, .file = path != nullptr ? path : ""};
  read_options(request, count, options, values);
  read_library_options(request, library_count, library_options, library_values);
  return load(real, library, request, [&] {
    return real.call(library, path, options, values, count, library_options, library_values, library_count);
  });
}

CUresult on_library_kernel(const original<PFN_cuLibraryGetKernel_v12000>& real, CUkernel* kernel,
                           CUlibrary library, const char* name) {
  return note_use(real.call(kernel, library, name), library);
}

CUresult on_library_kernels(const original<PFN_cuLibraryEnumerateKernels_v12040>& real, CUkernel* kernels,
                            unsigned count, CUlibrary library) {
  return note_use(real.call(kernels, count, library), library);
}

CUresult on_get_managed(const original<PFN_cuLibraryGetManaged_v12000>& real, CUdeviceptr* address,
                        std::size_t* size, CUlibrary library, const char* name) {
  return note_use(on_unrepeatable(real, address, size, library, name), library);
}

CUresult on_library_module(const original<PFN_cuLibraryGetModule_v12000>& real, CUmodule* module,
                           CUlibrary library) {
  const CUresult status = real.call(module, library);
  if (status == CUDA_SUCCESS) process().modules.note_library_part(*module, {library, current_context()});
  return note_use(status, library);
}

CUresult on_kernel_function(const original<PFN_cuKernelGetFunction_v12000>& real, CUfunction* function,
                            CUkernel kernel) {
  const CUresult status = real.call(function, kernel);
  CUlibrary library = nullptr;
  CUmodule module = nullptr;
  if (status != CUDA_SUCCESS || MEDUSA_TRY(cuKernelGetLibrary, &library, kernel) != CUDA_SUCCESS)
    return status;
  const library_part part{library, current_context()};
  process().modules.note_library_part(*function, part);
  if (MEDUSA_TRY(cuFuncGetModule, &module, *function) == CUDA_SUCCESS)
    process().modules.note_library_part(module, part);
  return status;
}

CUresult on_function_attribute(const original<PFN_cuFuncSetAttribute_v9000>& real, CUfunction function,
                               CUfunction_attribute attribute, int value) {
  if (live::is_cluster_size(attribute)) the_session().note_cluster_size_changing();
  const CUresult status = real.call(function, attribute, value);
  process().modules.note_attribute_set();
  if (status == CUDA_SUCCESS) the_session().note_function_attribute_set(real, function, std::nullopt);
  return status;
}

CUresult on_kernel_attribute(const original<PFN_cuKernelSetAttribute_v12000>& real,
                             CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice ordinal) {
  if (live::is_cluster_size(attribute)) the_session().note_cluster_size_changing();
  const CUresult status = real.call(attribute, value, kernel, ordinal);
  process().modules.note_attribute_set();
  if (status == CUDA_SUCCESS) the_session().note_kernel_attribute_set(real, kernel, ordinal, std::nullopt);
  return status;
}

CUresult on_cache_config(const original<PFN_cuFuncSetCacheConfig_v3000>& real, CUfunction function,
                         CUfunc_cache config) {
  const CUresult status = note_cache_config(real.call(function, config), function, 0, config);
  if (status == CUDA_SUCCESS) the_session().note_function_attribute_set(real, function, config);
  return status;
}

CUresult on_cache_config(const original<PFN_cuKernelSetCacheConfig_v12000>& real, CUkernel kernel,
                         CUfunc_cache config, CUdevice ordinal) {
  const CUresult status = note_cache_config(real.call(kernel, config, ordinal), kernel, ordinal, config);
  if (status == CUDA_SUCCESS) the_session().note_kernel_attribute_set(real, kernel, ordinal, config);
  return status;
}

CUresult on_cache_config(const original<PFN_cuCtxSetCacheConfig_v3020>& real, CUfunc_cache config) {
  const CUresult status = real.call(config);
  if (status != CUDA_SUCCESS) return status;
  static_cast<void>(the_session());
  return note_cache_config(status, current_context(), 0, config);
}

CUresult unload(void* module_or_library, const driver_call& call) {
  return the_session().release_module(module_or_library) ? call() : CUDA_SUCCESS;
}

void note_global(void* module_or_library, const char* name, CUdeviceptr address, std::size_t size) {
  note_use(CUDA_SUCCESS, module_or_library);
  the_session().note_global_found(module_or_library, {name, {address, size}});
}

}  // namespace medusa
