#include "interpose/driver_memory_hooks.hpp"

#include "interpose/hook_state.hpp"
#include "interpose/mode.hpp"

namespace medusa {

CUresult note_obtained(const call_site& site, CUresult status, driver_memory_kind kind,
                       const CUdeviceptr* address, std::size_t size) {
  if (status != CUDA_SUCCESS || size == 0 || !is_capture_start()) return status;
  driver_memory_table& table = process().driver_memory;
  CUcontext context = nullptr;
  MEDUSA_TRY(cuCtxGetCurrent, &context);
  table.add({{*address, size}, kind, context, session::stage_id(), is_called_by_nccl(site.caller)});
  const bool is_attached = kind == driver_memory_kind::registered || kind == driver_memory_kind::mapped;
  if (stage_recorder* stage = stage_of(site); stage != nullptr && is_attached) stage->note_attached(*address);
  return status;
}

CUresult note_obtained(const call_site& site, CUresult status, driver_memory_kind kind, void* const* pointer,
                       std::size_t size) {
  if (status != CUDA_SUCCESS || size == 0) return status;
  const CUdeviceptr address = address_of(*pointer);
  return note_obtained(site, status, kind, &address, size);
}

CUresult note_obtained_in_stream(const call_site& site, CUresult status, const CUdeviceptr* address,
                                 std::size_t size, CUstream stream) {
  if (status != CUDA_SUCCESS || size == 0 || !is_capture_start()) return status;
  if (!capture_of(site.stream(stream)))
    return note_obtained(site, status, driver_memory_kind::pool, address, size);
  process().driver_memory.add_graph_addresses({*address, size});
  return status;
}

CUresult note_imported(const call_site& site, CUresult status, const CUdeviceptr* address) {
  if (status != CUDA_SUCCESS || !is_capture_start()) return status;
  CUdeviceptr base = 0;
  std::size_t size = 0;
  if (MEDUSA_TRY(cuMemGetAddressRange, &base, &size, *address) != CUDA_SUCCESS) return status;
  return note_obtained(site, status, driver_memory_kind::imported, address, base + size - *address);
}

CUresult give_back(const call_site& site, range addresses, const driver_call& call) {
  if (!is_capture_start()) return call();
  driver_memory_table& table = process().driver_memory;
  const std::vector<driver_allocation> returned = table.starting_in(addresses);
  const CUresult status = call();
  if (status != CUDA_SUCCESS) return status;
  stage_recorder* stage = stage_of(site);
  for (const driver_allocation& one : returned) {
    table.remove(one);
    if (stage == nullptr) continue;
    stage->note_gone(one.addresses);
    if (one.stage_id != session::stage_id()) {
      stage->must_run(fmt::format("it calls {} on {} at {:#x}, which is older than the stage", site.name,
                                  describe(one.kind), one.addresses.address));
    }
  }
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
