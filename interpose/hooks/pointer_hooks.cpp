#include "interpose/hooks/pointer_hooks.hpp"

#include <cstring>

#include "interpose/hooks/hook_state.hpp"

namespace medusa {
namespace {

// Whether the address lies in the fixed range and in no allocation. The driver may still have it mapped, as
// part of a granule that other allocations share.
bool is_vacant(std::uint64_t address, const std::optional<allocation>& holder) {
  return !holder && process().memory.addresses().holds(address);
}

template <typename T>
void store(void* value, T answer) {
  std::memcpy(value, &answer, sizeof answer);
}

// Replaces the driver's answer with the one that it would give for cuMemAlloc's memory. The width of its
// booleans is not documented, so only their first byte is set.
void correct(void* value, CUpointer_attribute attribute, const allocation& holder) {
  if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) store(value, holder.record.address);
  if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE) store(value, holder.addresses().size);
  if (holder.kind() == memory_kind::reservation) return;
  if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT)
    store(value, address_of(process().devices.context(holder.device)));
  if (holder.kind() == memory_kind::pinned) return;
  if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID) store(value, holder.serial | 1ULL << 62);
  if (attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
    store(value, holder.kind() == memory_kind::device);
  if (attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) store(value, holder.sync_memops);
  if (attribute == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES) store(value, false);
}

}  // namespace

CUresult on_address_range(const original<PFN_cuMemGetAddressRange_v3020>& real, CUdeviceptr* base,
                          std::size_t* size, CUdeviceptr address) {
  const std::optional<allocation> holder = process().memory.find(address);
  if (is_vacant(address, holder)) return CUDA_ERROR_NOT_FOUND;
  if (!holder || holder->kind() == memory_kind::reservation) return real.call(base, size, address);
  if (base != nullptr) *base = holder->record.address;
  if (size != nullptr) *size = holder->addresses().size;
  return CUDA_SUCCESS;
}

CUresult on_pointer_attribute(const original<PFN_cuPointerGetAttribute_v4000>& real, void* value,
                              CUpointer_attribute attribute, CUdeviceptr address) {
  const std::optional<allocation> holder = process().memory.find(address);
  if (is_vacant(address, holder)) return CUDA_ERROR_INVALID_VALUE;
  // Mapped memory has no context, so the driver may refuse to name one.
  const bool is_known = holder && value != nullptr && attribute == CU_POINTER_ATTRIBUTE_CONTEXT &&
                        holder->kind() != memory_kind::reservation;
  const CUresult status = is_known ? CUDA_SUCCESS : real.call(value, attribute, address);
  if (status == CUDA_SUCCESS && holder) correct(value, attribute, *holder);
  return status;
}

CUresult on_pointer_attributes(const original<PFN_cuPointerGetAttributes_v7000>& real, unsigned count,
                               CUpointer_attribute* attributes, void** values, CUdeviceptr address) {
  const std::optional<allocation> holder = process().memory.find(address);
  const CUresult status = real.call(count, attributes, values, is_vacant(address, holder) ? 0 : address);
  for (unsigned i = 0; status == CUDA_SUCCESS && holder && i < count; ++i)
    correct(values[i], attributes[i], *holder);
  return status;
}

CUresult on_set_pointer_attribute(const original<PFN_cuPointerSetAttribute_v6000>& real, const void* value,
                                  CUpointer_attribute attribute, CUdeviceptr address) {
  const std::optional<allocation> holder = process().memory.find(address);
  if (is_vacant(address, holder)) return CUDA_ERROR_INVALID_VALUE;
  const CUresult status = real.call(value, attribute, address);
  const bool is_medusas_to_keep = holder && holder->kind() == memory_kind::device &&
                                  attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && value != nullptr;
  if (status == CUDA_SUCCESS || is_medusas_to_keep)
    the_session().note_side_effect(real, side_effect::lasting);
  if (!is_medusas_to_keep) return status;
  process().memory.set_sync_memops(address, *static_cast<const char*>(value) != 0);
  return CUDA_SUCCESS;
}

CUresult on_retain_handle(const original<PFN_cuMemRetainAllocationHandle_v11000>& real,
                          CUmemGenericAllocationHandle* handle, void* pointer) {
  const std::optional<allocation> holder = process().memory.find(address_of(pointer));
  if (is_vacant(address_of(pointer), holder) || (holder && holder->kind() != memory_kind::reservation))
    return CUDA_ERROR_INVALID_VALUE;
  const CUresult status = real.call(handle, pointer);
  if (status == CUDA_SUCCESS) process().mappings.note_retained(*handle, address_of(pointer));
  return status;
}

CUresult on_host_flags(const original<PFN_cuMemHostGetFlags_v2030>& real, unsigned* flags, void* pointer) {
  const std::optional<allocation> holder = process().memory.find(address_of(pointer));
  if (!holder || holder->kind() != memory_kind::pinned || flags == nullptr) return real.call(flags, pointer);
  *flags = holder->record.flags | CU_MEMHOSTALLOC_DEVICEMAP;  // implied by unified addressing
  return CUDA_SUCCESS;
}

CUresult on_host_unregister(const original<PFN_cuMemHostUnregister_v4000>& real, void* pointer) {
  if (process().memory.addresses().holds(address_of(pointer))) return CUDA_ERROR_INVALID_VALUE;
  return the_session().give_back(real, {address_of(pointer), 1}, [&] { return real.call(pointer); });
}

}  // namespace medusa
