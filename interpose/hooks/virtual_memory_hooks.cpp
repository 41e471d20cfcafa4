#include "interpose/hooks/virtual_memory_hooks.hpp"

#include <bit>

#include "interpose/hooks/allocation_hooks.hpp"
#include "interpose/hooks/driver_memory_hooks.hpp"
#include "interpose/hooks/hook_state.hpp"

namespace medusa {

bool is_reserved(range addresses) {
  for (std::uint64_t next = addresses.address; next < addresses.end();) {
    const std::optional<allocation> holder = process().memory.find(next);
    if (!holder || holder->kind() != memory_kind::reservation) return false;
    next = holder->addresses().end();
  }
  return true;
}

// The program's address is a hint, which it must be ready to see ignored.
CUresult on_reserve(const original<PFN_cuMemAddressReserve_v10020>& real, CUdeviceptr* address,
                    std::size_t size, std::size_t alignment, CUdeviceptr hint, unsigned long long flags) {
  const bool is_valid = address != nullptr && flags == 0 && size % 4096 == 0 &&
                        (alignment == 0 || std::has_single_bit(alignment));
  const std::uint64_t taken =
      is_valid ? try_allocate(real, {.kind = memory_kind::reservation, .size = size, .alignment = alignment})
               : 0;
  if (taken == 0) return real.call(address, size, alignment, hint, flags);
  *address = taken;
  return CUDA_SUCCESS;
}

CUresult on_free_reservation(const original<PFN_cuMemAddressFree_v10020>& real, CUdeviceptr address,
                             std::size_t size) {
  if (!process().memory.addresses().holds(address)) return real.call(address, size);
  const std::optional<allocation> found = process().memory.find(address);
  if (!found || found->kind() != memory_kind::reservation || found->addresses() != range{address, size} ||
      !process().mappings.inside({address, size}).empty()) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  the_session().note_freeing(*found, nullptr);
  process().memory.discard(address);
  return CUDA_SUCCESS;
}

CUresult on_map(const original<PFN_cuMemMap_v10020>& real, CUdeviceptr address, std::size_t size,
                std::size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
  const bool is_fixed = process().memory.addresses().holds(address);
  if (is_fixed && !is_reserved({address, size})) return CUDA_ERROR_INVALID_VALUE;
  const CUresult status = real.call(address, size, offset, handle, flags);
  if (status != CUDA_SUCCESS) return status;
  if (is_fixed) process().mappings.add({address, size}, current_stage_id(), handle);
  if (!is_fixed) note_obtained(real, status, driver_memory_kind::mapped, &address, size);
  the_session().note_mapped(handle, {address, size});
  return status;
}

CUresult on_unmap(const original<PFN_cuMemUnmap_v10020>& real, CUdeviceptr address, std::size_t size) {
  if (!process().memory.addresses().holds(address))
    return the_session().give_back(real, {address, size}, [&] { return real.call(address, size); });
  if (!is_reserved({address, size})) return CUDA_ERROR_INVALID_VALUE;
  const CUresult status = real.call(address, size);
  if (status == CUDA_SUCCESS)
    the_session().note_unmapped({address, size}, process().mappings.remove({address, size}));
  return status;
}

CUresult on_create_memory(const original<PFN_cuMemCreate_v10020>& real, CUmemGenericAllocationHandle* handle,
                          std::size_t size, const CUmemAllocationProp* properties, unsigned long long flags) {
  const CUresult status = with_room([&] { return real.call(handle, size, properties, flags); });
  if (status == CUDA_SUCCESS) the_session().note_memory_created(*handle, size, *properties);
  return status;
}

CUresult on_release_memory(const original<PFN_cuMemRelease_v10020>& real,
                           CUmemGenericAllocationHandle handle) {
  the_session().note_memory_releasing(handle);
  process().mappings.note_released(handle);
  return real.call(handle);
}

CUresult on_set_access(const original<PFN_cuMemSetAccess_v10020>& real, CUdeviceptr address, std::size_t size,
                       const CUmemAccessDesc* access, std::size_t count) {
  const CUresult status = real.call(address, size, access, count);
  if (status == CUDA_SUCCESS) the_session().note_access_changed({address, size});
  return status;
}

CUresult on_export_memory(const original<PFN_cuMemExportToShareableHandle_v10020>& real, void* shared,
                          CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                          unsigned long long flags) {
  the_session().note_memory_exporting(handle);
  return real.call(shared, handle, type, flags);
}

}  // namespace medusa
