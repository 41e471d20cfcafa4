// Calls that load and unload code, find kernels and globals in it, and set the attributes of kernels.
#pragma once

#include "interpose/session/original.hpp"

namespace medusa {

CUresult on_load_module_file(const original<PFN_cuModuleLoad_v2000>& real, CUmodule* module,
                             const char* path);
CUresult on_load_module(const original<PFN_cuModuleLoadData_v2000>& real, CUmodule* module,
                        const void* image);
CUresult on_load_fatbin(const original<PFN_cuModuleLoadFatBinary_v2000>& real, CUmodule* module,
                        const void* image);
CUresult on_load_module_with_options(const original<PFN_cuModuleLoadDataEx_v2010>& real, CUmodule* module,
                                     const void* image, unsigned count, CUjit_option* options, void** values);
CUresult on_load_library(const original<PFN_cuLibraryLoadData_v12000>& real, CUlibrary* library,
                         const void* image, CUjit_option* options, void** values, unsigned count,
                         CUlibraryOption* library_options, void** library_values, unsigned library_count);
CUresult on_load_library(const original<PFN_cuLibraryLoadFromFile_v12000>& real, CUlibrary* library,
                         const char* path, CUjit_option* options, void** values, unsigned count,
                         CUlibraryOption* library_options, void** library_values, unsigned library_count);
CUresult on_library_kernel(const original<PFN_cuLibraryGetKernel_v12000>& real, CUkernel* kernel,
                           CUlibrary library, const char* name);
CUresult on_library_kernels(const original<PFN_cuLibraryEnumerateKernels_v12040>& real, CUkernel* kernels,
                            unsigned count, CUlibrary library);
CUresult on_get_managed(const original<PFN_cuLibraryGetManaged_v12000>& real, CUdeviceptr* address,
                        std::size_t* size, CUlibrary library, const char* name);
CUresult on_library_module(const original<PFN_cuLibraryGetModule_v12000>& real, CUmodule* module,
                           CUlibrary library);
CUresult on_kernel_function(const original<PFN_cuKernelGetFunction_v12000>& real, CUfunction* function,
                            CUkernel kernel);

CUresult on_function_attribute(const original<PFN_cuFuncSetAttribute_v9000>& real, CUfunction function,
                               CUfunction_attribute attribute, int value);
CUresult on_kernel_attribute(const original<PFN_cuKernelSetAttribute_v12000>& real,
                             CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice ordinal);

CUresult unload(void* module_or_library, const driver_call& call);
void note_global(void* module_or_library, const char* name, CUdeviceptr address, std::size_t size);

template <typename Function, typename Handle>
CUresult on_unload(const original<Function>& real, Handle handle) {
  return unload(handle, [&] { return real.call(handle); });
}

CUresult on_cache_config(const original<PFN_cuFuncSetCacheConfig_v3000>& real, CUfunction function,
                         CUfunc_cache config);
CUresult on_cache_config(const original<PFN_cuKernelSetCacheConfig_v12000>& real, CUkernel kernel,
                         CUfunc_cache config, CUdevice ordinal);
CUresult on_cache_config(const original<PFN_cuCtxSetCacheConfig_v3020>& real, CUfunc_cache config);

template <typename Function, typename Handle>
CUresult on_get_global(const original<Function>& real, CUdeviceptr* address, std::size_t* size, Handle handle,
                       const char* name) {
  std::size_t own_size = 0;
  if (address != nullptr && size == nullptr) size = &own_size;
  const CUresult status = real.call(address, size, handle, name);
  if (status == CUDA_SUCCESS && address != nullptr) note_global(handle, name, *address, *size);
  return status;
}

}  // namespace medusa
