#include "interpose/hooks/driver_memory_hooks.hpp"

#include "interpose/hooks/hook_state.hpp"

namespace medusa {

CUresult note_obtained(const call_site& site, CUresult status, driver_memory_kind kind,
                       const CUdeviceptr* address, std::size_t size) {
  if (status == CUDA_SUCCESS && size != 0) the_session().note_obtained(site, kind, {*address, size}, nullptr);
  return status;
}

CUresult note_obtained(const call_site& site, CUresult status, driver_memory_kind kind, void* const* pointer,
                       std::size_t size) {
  if (status != CUDA_SUCCESS || size == 0) return status;
  const CUdeviceptr address = address_of(*pointer);
  return note_obtained(site, status, kind, &address, size);
}

CUresult note_imported(const call_site& site, CUresult status, const CUdeviceptr* address) {
  if (status == CUDA_SUCCESS) the_session().note_imported(site, *address);
  return status;
}

CUresult on_allocate_managed(const original<PFN_cuMemAllocManaged_v6000>& real, CUdeviceptr* address,
                             std::size_t size, unsigned flags) {
  return note_obtained(real, real.call(address, size, flags), driver_memory_kind::managed, address, size);
}

CUresult on_host_register(const original<PFN_cuMemHostRegister_v6050>& real, void* pointer, std::size_t size,
                          unsigned flags) {
  return note_obtained(real, real.call(pointer, size, flags), driver_memory_kind::registered, &pointer, size);
}

CUresult on_import_from_pool(const original<PFN_cuMemPoolImportPointer_v11020>& real, CUdeviceptr* address,
                             CUmemoryPool pool, CUmemPoolPtrExportData* shared) {
  return note_imported(real, real.call(address, pool, shared), address);
}

CUresult on_map_external(const original<PFN_cuExternalMemoryGetMappedBuffer_v10000>& real,
                         CUdeviceptr* address, CUexternalMemory memory,
                         const CUDA_EXTERNAL_MEMORY_BUFFER_DESC* buffer) {
  const CUresult status = real.call(address, memory, buffer);
  if (status != CUDA_SUCCESS) return status;
  return note_obtained(real, status, driver_memory_kind::imported, address, buffer->size);
}

CUresult on_add_allocation_node(const original<PFN_cuGraphAddMemAllocNode_v11040>& real, CUgraphNode* node,
                                CUgraph graph, const CUgraphNode* dependencies, std::size_t count,
                                CUDA_MEM_ALLOC_NODE_PARAMS* parameters) {
  const CUresult status = real.call(node, graph, dependencies, count, parameters);
  if (status == CUDA_SUCCESS)
    process().driver_memory.add_graph_addresses({parameters->dptr, parameters->bytesize});
  return status;
}

}  // namespace medusa
