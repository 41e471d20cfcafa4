// Virtual memory management: reservations, physical allocations, mappings and their export.

#include "emulator/driver/virtual_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/device.hpp"
#include "emulator/driver/multicast.hpp"
#include "emulator/driver/quirks.hpp"

namespace medusa::emulator {
namespace {

void require_support() {
  require(settings().virtual_memory, "the device has no virtual memory management", CUDA_ERROR_NOT_SUPPORTED);
}

CUdevice device_at(const CUmemLocation& location) {
  require(location.type != CU_MEM_LOCATION_TYPE_INVALID, "the location has no type");
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, "the device has no host VMM",
          CUDA_ERROR_NOT_SUPPORTED);
  return checked_device(location.id);
}

CUdevice check_properties(const CUmemAllocationProp& properties) {
  require_support();
  require(properties.type == CU_MEM_ALLOCATION_TYPE_PINNED, "the allocation type must be PINNED");
  require(properties.win32HandleMetaData == nullptr, "Windows metadata must be null");
  require(properties.requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
          "only POSIX descriptors can be exported", CUDA_ERROR_NOT_SUPPORTED);
  return device_at(properties.location);
}

void require_granules(std::uint64_t address, std::uint64_t size) {
  require(size != 0 && size % granularity == 0 && address % granularity == 0 && address + size > address,
          "the address and size must be multiples of the granularity");
}

// The mappings that make up the range exactly.
std::vector<mapping*> whole_mappings(std::uint64_t begin, std::uint64_t size) {
  require_granules(begin, size);
  std::vector<mapping*> result;
  for (std::uint64_t next = begin; next < begin + size; next = result.back()->end()) {
    mapping* found = addresses().starting_at(next);
    require(found != nullptr && found->kind == memory_kind::mapped && found->end() <= begin + size,
            "the range must consist of whole mappings");
    result.push_back(found);
  }
  return result;
}

const mapping& mapping_at(std::uint64_t address) {
  const mapping* found = addresses().containing(address);
  require(found != nullptr && found->kind == memory_kind::mapped, "the address was not mapped by cuMemMap");
  return *found;
}

}  // namespace

std::shared_ptr<memory_handle> find_handle(CUmemGenericAllocationHandle handle) {
  return find<memory_handle>(handle, CUDA_ERROR_INVALID_VALUE);
}

CUmemGenericAllocationHandle make_handle(std::shared_ptr<physical_memory> memory, CUdevice device) {
  const auto created = create<memory_handle>();
  created->memory = std::move(memory);
  created->device = device;
  return created->handle();
}

namespace api {

void mem_get_allocation_granularity(std::size_t* result, const CUmemAllocationProp* properties,
                                    CUmemAllocationGranularity_flags option) {
  check_properties(given(properties));
  require(option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED, "unknown option");
  given(result) = granularity;
}

void mem_address_reserve(CUdeviceptr* address, std::size_t size, std::size_t alignment, CUdeviceptr hint,
                         unsigned long long flags) {
  require_support();
  CUdeviceptr& result = given(address);
  require_granules(hint, size);
  require((alignment & (alignment - 1)) == 0, "the alignment must be a power of two");
  require(flags == 0, "the flags must be 0");
  result = reserve_host_addresses(size, alignment > granularity ? alignment : granularity, hint);
  addresses().reservations.emplace(result, size);
}

void mem_address_free(CUdeviceptr address, std::size_t size) {
  const auto [begin, reserved] = addresses().reservation_at(address);
  require(size != 0 && begin == address && reserved == size, "the range is not exactly one reservation");
  require(!addresses().overlaps_mapping(address, size), "part of the reservation is still mapped");
  addresses().reservations.erase(address);
  munmap(reinterpret_cast<void*>(address), size);
}

void mem_create(CUmemGenericAllocationHandle* handle, std::size_t size, const CUmemAllocationProp* properties,
                unsigned long long flags) {
  CUmemGenericAllocationHandle& result = given(handle);
  const CUdevice device = check_properties(given(properties));
  require_granules(0, size);
  require(flags == 0, "the flags must be 0");
  const bool shareable = properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE;
  result = make_handle(physical_memory::on_device(device, size, shareable, properties), device);
}

void mem_release(CUmemGenericAllocationHandle handle) {
  if (--find_handle(handle)->references == 0) retire(handle);
}

void mem_map(CUdeviceptr address, std::size_t size, std::size_t offset, CUmemGenericAllocationHandle handle,
             unsigned long long flags) {
  const auto source = find_handle(handle);
  require_granules(address, size);
  require(flags == 0, "the flags must be 0");
  const physical_memory::description& about = source->memory->about();
  const std::uint64_t whole = source->is_multicast() ? about.multicast_size : about.size;
  if (source->is_multicast()) wait_for_team(*source);
  require(size <= whole, "the size is more than the allocation's");
  require(offset == 0 && size == whole, "only a whole allocation can be mapped", CUDA_ERROR_NOT_SUPPORTED);
  const auto [begin, reserved] = addresses().reservation_at(address);
  require(address + size <= begin + reserved, "the range is not inside one reservation");
  require(!addresses().overlaps_mapping(address, size), "part of the range is mapped already");
  // Only multimem instructions may use a multicast address, so any other access finds no memory there.
  const auto memory = source->is_multicast() ? nullptr : source->memory;
  addresses().add({memory_kind::mapped, size, memory, nullptr, source->device, address}).handle = source;
}

void mem_unmap(CUdeviceptr address, std::size_t size) {
  for (const mapping* one : whole_mappings(address, size)) addresses().remove(one->begin);
}

void mem_set_access(CUdeviceptr address, std::size_t size, const CUmemAccessDesc* rights, std::size_t count) {
  require(rights != nullptr && count != 0, "no rights are given");
  for (std::size_t at = 0; at < count; ++at) {
    device_at(rights[at].location);
    require(rights[at].flags <= CU_MEM_ACCESS_FLAGS_PROT_READ ||
                rights[at].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            "unknown access flags");
  }
  for (mapping* one : whole_mappings(address, size)) {
    for (std::size_t at = 0; at < count; ++at) {
      one->readers[rights[at].location.id] = rights[at].flags != CU_MEM_ACCESS_FLAGS_PROT_NONE;
      one->writers[rights[at].location.id] = rights[at].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    }
  }
}

void mem_get_access(unsigned long long* flags, const CUmemLocation* location, CUdeviceptr address) {
  const CUdevice device = device_at(given(location));
  const mapping& found = mapping_at(address);
  given(flags) = found.writers[device]   ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                 : found.readers[device] ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                         : CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

void mem_retain_allocation_handle(CUmemGenericAllocationHandle* handle, void* address) {
  const auto& retained = mapping_at(reinterpret_cast<std::uint64_t>(address)).handle;
  given(handle) = retained->handle();
  if (retained->references++ == 0) publish(retained);
}

void mem_get_allocation_properties_from_handle(CUmemAllocationProp* properties,
                                               CUmemGenericAllocationHandle handle) {
  const auto found = find_handle(handle);
  given(properties) = found->memory->about().properties;
  properties->location.id = found->device;
}

void mem_export_to_shareable_handle(void* shareable, CUmemGenericAllocationHandle handle,
                                    CUmemAllocationHandleType type, unsigned long long flags) {
  int& result = given(static_cast<int*>(shareable));
  if (has(quirk::export_needs_context)) static_cast<void>(current_context());
  const auto memory = find_handle(handle)->memory;
  require(flags == 0, "the flags must be 0");
  require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
              type == memory->about().properties.requestedHandleTypes,
          "the allocation was not created for this type of handle");
  result = fcntl(memory->descriptor(), F_DUPFD_CLOEXEC, 0);
  require(result >= 0, "no file descriptor is left", CUDA_ERROR_OPERATING_SYSTEM);
}

void mem_import_from_shareable_handle(CUmemGenericAllocationHandle* handle, void* shareable,
                                      CUmemAllocationHandleType type) {
  require_support();
  CUmemGenericAllocationHandle& result = given(handle);
  require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "only POSIX descriptors can be imported",
          CUDA_ERROR_NOT_SUPPORTED);
  auto memory = physical_memory::imported(static_cast<int>(reinterpret_cast<std::intptr_t>(shareable)));
  require(memory && memory->about().virtual_memory, "the descriptor is not an exported allocation");
  const CUdevice device =
      memory->about().multicast_size != 0 ? 0 : visible_device(memory->about().machine_device);
  require(device >= 0, "the allocation's device is not visible", CUDA_ERROR_INVALID_DEVICE);
  result = make_handle(std::move(memory), device);
}

}  // namespace api
}  // namespace medusa::emulator
