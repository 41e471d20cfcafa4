#include "interpose/module_hooks.hpp"

#include "interpose/hook_state.hpp"
#include "interpose/mode.hpp"
#include "interpose/write_hooks.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

// Keeps the options that shape the code. Call before the driver does, since it writes to some.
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

// An image that Medusa cannot read is the driver's to judge. A stage that needs it will say so.
template <typename Handle>
CUresult load_once(const call_site& site, Handle* handle, load_request& request, const driver_call& call) {
  session& medusa = session::using_cuda();
  if (handle == nullptr || (request.image == nullptr && request.file.empty())) return call();
  request.caller = site.caller;
  request.stage_id = session::stage_id();
  graph_preparer* const preparer = medusa.preparer();
  std::shared_lock<std::shared_timed_mutex> none_in_background;
  if (preparer != nullptr) none_in_background = preparer->code().hold_loads();
  try {
    if (void* adopted = medusa.process.modules.adopt(request)) {
      if (preparer != nullptr) preparer->code().note_adopted(adopted);
      *handle = static_cast<Handle>(adopted);
      return CUDA_SUCCESS;
    }
  } catch (const error&) {  // NOLINT(bugprone-empty-catch)
  }
  const CUresult status = call();
  try {
    if (status == CUDA_SUCCESS && (medusa.is_tracking() || is_capture_start()) &&
        !is_called_by_nccl(site.caller)) {
      medusa.process.modules.add(*handle, request);
      if (recorder* recording = medusa.recording()) recording->note_loaded(*handle);
      if (graph_recorder* recording = medusa.recording_graphs()) recording->note_loaded(*handle);
    }
  } catch (const error&) {  // NOLINT(bugprone-empty-catch)
  }
  return status;
}

template <typename Handle>
CUresult load(const call_site& site, Handle* handle, load_request request, const driver_call& call) {
  return with_room([&] { return load_once(site, handle, request, call); });
}

CUresult note_cache_config(CUresult status, const void* owner, CUdevice ordinal, CUfunc_cache config) {
  note_attribute_set();
  if (unstaged_start* start = session::using_cuda().unstaged(); start != nullptr && status == CUDA_SUCCESS)
    start->note_cache_config(owner, ordinal, config);
  return status;
}

observations& seen() { return session::using_cuda().recording()->seen(); }

// A restored start would still have the module, and take its old globals for those of a fresh copy.
void note_unloading(stage_recorder& stage, void* module_or_library) {
  const module_pointer module = process().modules.by_handle(module_or_library);
  if (!module || module->stage_id == session::stage_id()) return;
  try {
    if (!process().modules.has_globals(*module)) return;
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): an image that cannot be read may have some
  }
  stage.must_run(fmt::format("it unloads a module from {} that has globals, and that it did not load",
                             in_quotes(module->origin)));
}

CUresult note_use(CUresult status, void* module_or_library) {
  if (status == CUDA_SUCCESS) process().modules.note_use(module_or_library, session::stage_id());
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
  const CUresult status = real.call(function, attribute, value);
  note_attribute_set();
  if (status != CUDA_SUCCESS || !is_capture_start()) return status;
  // Newer drivers take a CUkernel in place of a function.
  CUmodule module = nullptr;
  CUkernel kernel = nullptr;
  if (MEDUSA_TRY(cuFuncGetModule, &module, function) != CUDA_SUCCESS)
    kernel = reinterpret_cast<CUkernel>(std::exchange(function, nullptr));
  if (CUdevice ordinal = 0; MEDUSA_TRY(cuCtxGetDevice, &ordinal) == CUDA_SUCCESS)
    process().modules.note_configured(function, kernel, ordinal);
  if (stage_recorder* stage = stage_of(real)) stage->note_attribute(function, kernel, current_context());
  return status;
}

CUresult on_kernel_attribute(const original<PFN_cuKernelSetAttribute_v12000>& real,
                             CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice ordinal) {
  const CUresult status = real.call(attribute, value, kernel, ordinal);
  note_attribute_set();
  if (status != CUDA_SUCCESS || !is_capture_start()) return status;
  session& medusa = session::using_cuda();
  medusa.process.modules.note_configured(nullptr, kernel, ordinal);
  stage_recorder* stage = stage_of(real);
  if (stage == nullptr) return status;
  // Libraries set them for every GPU, and those that the process has not used do not matter.
  const std::optional<std::uint32_t> device = medusa.process.devices.known_ordinal(ordinal);
  if (device && medusa.process.devices.has_context(*device))
    stage->note_attribute(nullptr, kernel, medusa.process.devices.context(*device));
  return status;
}

CUresult on_cache_config(const original<PFN_cuFuncSetCacheConfig_v3000>& real, CUfunction function,
                         CUfunc_cache config) {
  return note_cache_config(real.call(function, config), function, 0, config);
}

CUresult on_cache_config(const original<PFN_cuKernelSetCacheConfig_v12000>& real, CUkernel kernel,
                         CUfunc_cache config, CUdevice ordinal) {
  return note_cache_config(real.call(kernel, config, ordinal), kernel, ordinal, config);
}

CUresult on_cache_config(const original<PFN_cuCtxSetCacheConfig_v3020>& real, CUfunc_cache config) {
  const CUresult status = real.call(config);
  if (status != CUDA_SUCCESS) return status;
  static_cast<void>(session::using_cuda());
  return note_cache_config(status, current_context(), 0, config);
}

CUresult unload(void* module_or_library, const driver_call& call) {
  session& medusa = session::using_cuda();
  if (stage_recorder* stage = medusa.recording_stage()) note_unloading(*stage, module_or_library);
  if (medusa.recording() != nullptr) seen().forget_globals(module_or_library);
  bool may_go = false;
  const auto release = [&] { may_go = medusa.process.modules.release(module_or_library); };
  if (graph_preparer* preparer = medusa.preparer()) {
    preparer->unloading(module_or_library, release);
  } else {
    release();
  }
  return may_go ? call() : CUDA_SUCCESS;
}

void note_attribute_set() { session::using_cuda().process.modules.note_attribute_set(); }

void note_global(void* module_or_library, const char* name, CUdeviceptr address, std::size_t size) {
  note_use(CUDA_SUCCESS, module_or_library);
  if (session::get().recording() != nullptr) seen().note_global(module_or_library, {name, {address, size}});
}

}  // namespace medusa
