// Allocating and freeing. A request that the fixed range cannot serve goes to the driver, so the program gets
// the driver's own memory or the driver's own error.
#pragma once

#include "interpose/session/original.hpp"
#include "runtime/memory/memory.hpp"

namespace medusa {

// Allocates from the fixed range, or returns 0 if the driver should serve the request. It fills in the
// request's stage id and device.
[[nodiscard]] std::uint64_t try_allocate(const call_site& site, allocation_request request);

CUresult on_allocate(const original<PFN_cuMemAlloc_v3020>& real, CUdeviceptr* address, std::size_t size);
CUresult on_allocate_pitched(const original<PFN_cuMemAllocPitch_v3020>& real, CUdeviceptr* address,
                             std::size_t* pitch, std::size_t width, std::size_t height,
                             unsigned element_size);
CUresult on_free(const original<PFN_cuMemFree_v3020>& real, CUdeviceptr address);
CUresult on_allocate_host(const original<PFN_cuMemAllocHost_v3020>& real, void** pointer, std::size_t size);
CUresult on_allocate_host(const original<PFN_cuMemHostAlloc_v2020>& real, void** pointer, std::size_t size,
                          unsigned flags);
CUresult on_free_host(const original<PFN_cuMemFreeHost_v2000>& real, void* pointer);
CUresult on_memory_info(const original<PFN_cuMemGetInfo_v3020>& real, std::size_t* free, std::size_t* total);
CUresult on_allocate_async(const original<PFN_cuMemAllocAsync_v11020>& real, CUdeviceptr* address,
                           std::size_t size, CUstream stream);
CUresult on_allocate_async(const original<PFN_cuMemAllocFromPoolAsync_v11020>& real, CUdeviceptr* address,
                           std::size_t size, CUmemoryPool pool, CUstream stream);
CUresult on_free_async(const original<PFN_cuMemFreeAsync_v11020>& real, CUdeviceptr address, CUstream stream);

}  // namespace medusa
