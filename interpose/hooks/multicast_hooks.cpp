#include "interpose/hooks/multicast_hooks.hpp"

#include "interpose/hooks/virtual_memory_hooks.hpp"

namespace medusa {

CUresult note_multicast(CUresult status, CUmemGenericAllocationHandle object) {
  if (status == CUDA_SUCCESS) process().mappings.note_multicast(object);
  return status;
}

// The driver binds only memory from cuMemCreate or a pool. NCCL tries to bind the program's buffers, and
// chooses its algorithm by the answer, so Medusa's buffers have to be refused as cuMemAlloc's are.
bool can_be_bound(range addresses) {
  const memory_manager& memory = process().memory;
  const bool is_medusas = memory.addresses().holds(addresses.address) || memory.find(addresses.address);
  return !is_medusas || is_reserved(addresses);
}

CUresult on_create_multicast(const original<PFN_cuMulticastCreate_v12010>& real,
                             CUmemGenericAllocationHandle* object, const CUmulticastObjectProp* properties) {
  const CUresult status = real.call(object, properties);
  return status == CUDA_SUCCESS ? note_multicast(status, *object) : status;
}

CUresult on_add_to_multicast(const original<PFN_cuMulticastAddDevice_v12010>& real,
                             CUmemGenericAllocationHandle object, CUdevice device) {
  return note_multicast(on_lasting_change(real, object, device), object);
}

}  // namespace medusa
