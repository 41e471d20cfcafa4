// Questions about pointers. Libraries choose their paths by the answers, so Medusa's memory must look
// like cuMemAlloc's, and not like the mappings that it is.
#pragma once

#include "interpose/session/original.hpp"

namespace medusa {

CUresult on_address_range(const original<PFN_cuMemGetAddressRange_v3020>& real, CUdeviceptr* base,
                          std::size_t* size, CUdeviceptr address);
CUresult on_pointer_attribute(const original<PFN_cuPointerGetAttribute_v4000>& real, void* value,
                              CUpointer_attribute attribute, CUdeviceptr address);
CUresult on_pointer_attributes(const original<PFN_cuPointerGetAttributes_v7000>& real, unsigned count,
                               CUpointer_attribute* attributes, void** values, CUdeviceptr address);
CUresult on_set_pointer_attribute(const original<PFN_cuPointerSetAttribute_v6000>& real, const void* value,
                                  CUpointer_attribute attribute, CUdeviceptr address);
CUresult on_retain_handle(const original<PFN_cuMemRetainAllocationHandle_v11000>& real,
                          CUmemGenericAllocationHandle* handle, void* pointer);
CUresult on_host_flags(const original<PFN_cuMemHostGetFlags_v2030>& real, unsigned* flags, void* pointer);
CUresult on_host_unregister(const original<PFN_cuMemHostUnregister_v4000>& real, void* pointer);

}  // namespace medusa
