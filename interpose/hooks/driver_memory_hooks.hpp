// Calls that give the program memory whose address the driver chooses. They only report it to the session.
#pragma once

#include "interpose/session/original.hpp"
#include "runtime/memory/driver_memory.hpp"

// cudaTypedefs.h hides this older version, which runtimes still ask for.
using PFN_cuMemHostRegister_v4000 = CUresult (*)(void*, size_t, unsigned);

namespace medusa {

// Each of these takes the status of a call that gives memory, and returns it. It reads the call's result only
// if the call has succeeded.
CUresult note_obtained(const call_site& site, CUresult status, driver_memory_kind kind,
                       const CUdeviceptr* address, std::size_t size);
CUresult note_obtained(const call_site& site, CUresult status, driver_memory_kind kind, void* const* pointer,
                       std::size_t size);
CUresult note_imported(const call_site& site, CUresult status, const CUdeviceptr* address);

CUresult on_allocate_managed(const original<PFN_cuMemAllocManaged_v6000>& real, CUdeviceptr* address,
                             std::size_t size, unsigned flags);
CUresult on_host_register(const original<PFN_cuMemHostRegister_v6050>& real, void* pointer, std::size_t size,
                          unsigned flags);
CUresult on_import_from_pool(const original<PFN_cuMemPoolImportPointer_v11020>& real, CUdeviceptr* address,
                             CUmemoryPool pool, CUmemPoolPtrExportData* shared);
CUresult on_map_external(const original<PFN_cuExternalMemoryGetMappedBuffer_v10000>& real,
                         CUdeviceptr* address, CUexternalMemory memory,
                         const CUDA_EXTERNAL_MEMORY_BUFFER_DESC* buffer);
CUresult on_add_allocation_node(const original<PFN_cuGraphAddMemAllocNode_v11040>& real, CUgraphNode* node,
                                CUgraph graph, const CUgraphNode* dependencies, std::size_t count,
                                CUDA_MEM_ALLOC_NODE_PARAMS* parameters);

}  // namespace medusa
