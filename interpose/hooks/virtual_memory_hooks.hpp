// The program's own calls for virtual memory management (VMM). Medusa serves its address reservations from
// the fixed range, and the program maps its own memory into them.
#pragma once

#include "interpose/session/original.hpp"
#include "support/range_set.hpp"

namespace medusa {

// Whether the program has reserved all these addresses of the fixed range. The driver cannot check that,
// because it sees the whole range as one reservation.
[[nodiscard]] bool is_reserved(range addresses);

CUresult on_reserve(const original<PFN_cuMemAddressReserve_v10020>& real, CUdeviceptr* address,
                    std::size_t size, std::size_t alignment, CUdeviceptr hint, unsigned long long flags);
CUresult on_free_reservation(const original<PFN_cuMemAddressFree_v10020>& real, CUdeviceptr address,
                             std::size_t size);
CUresult on_map(const original<PFN_cuMemMap_v10020>& real, CUdeviceptr address, std::size_t size,
                std::size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags);
CUresult on_unmap(const original<PFN_cuMemUnmap_v10020>& real, CUdeviceptr address, std::size_t size);
CUresult on_create_memory(const original<PFN_cuMemCreate_v10020>& real, CUmemGenericAllocationHandle* handle,
                          std::size_t size, const CUmemAllocationProp* properties, unsigned long long flags);
CUresult on_release_memory(const original<PFN_cuMemRelease_v10020>& real,
                           CUmemGenericAllocationHandle handle);
CUresult on_set_access(const original<PFN_cuMemSetAccess_v10020>& real, CUdeviceptr address, std::size_t size,
                       const CUmemAccessDesc* access, std::size_t count);
CUresult on_export_memory(const original<PFN_cuMemExportToShareableHandle_v10020>& real, void* shared,
                          CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                          unsigned long long flags);

}  // namespace medusa
