// Multicast objects, through which one instruction of a kernel reaches memory on several GPUs.
//
// Medusa notes their handles, so that it never reads their mappings. A process that imports such a handle
// cannot be told from one that imports memory, until it adds its GPU to the object or binds memory to it.
#pragma once

#include "interpose/hooks/side_effect_hooks.hpp"

namespace medusa {

// Takes the status of a call on a multicast object, and returns it.
CUresult note_multicast(CUresult status, CUmemGenericAllocationHandle object);
// Whether the driver would bind these addresses if Medusa were absent.
[[nodiscard]] bool can_be_bound(range addresses);

CUresult on_create_multicast(const original<PFN_cuMulticastCreate_v12010>& real,
                             CUmemGenericAllocationHandle* object, const CUmulticastObjectProp* properties);
CUresult on_add_to_multicast(const original<PFN_cuMulticastAddDevice_v12010>& real,
                             CUmemGenericAllocationHandle object, CUdevice device);

template <typename Function, typename... Rest>
CUresult on_bind_memory(const original<Function>& real, CUmemGenericAllocationHandle object, Rest... rest) {
  return note_multicast(on_unrepeatable(real, object, rest...), object);
}

// Both versions of cuMulticastBindAddr end with the address, the size and the flags.
template <typename Function, typename... Rest>
CUresult on_bind_address(const original<Function>& real, CUmemGenericAllocationHandle object, Rest... rest) {
  const std::tuple given(rest...);
  if (!can_be_bound({std::get<sizeof...(rest) - 3>(given), std::get<sizeof...(rest) - 2>(given)}))
    return CUDA_ERROR_INVALID_VALUE;
  return on_bind_memory(real, object, rest...);
}

}  // namespace medusa
