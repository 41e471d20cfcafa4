// Allocating device, managed and pinned memory, and asking what an address is.

#include <cstring>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/capture.hpp"
#include "emulator/driver/device.hpp"
#include "emulator/driver/quirks.hpp"

namespace medusa::emulator {
namespace api {
void ctx_get_current(CUcontext* handle);
}

namespace {

std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer); }

std::shared_ptr<context> context_for_allocation() {
  std::shared_ptr<context> current = current_context();
  refuse_if_unsafe();
  return current;
}

// Returns null if no context is current. The address names the owner, and Numba's cuda.close() frees its
// buffers after it has popped every context.
std::shared_ptr<context> context_for_free() {
  CUcontext current = nullptr;
  api::ctx_get_current(&current);
  if (current != nullptr) return context_for_allocation();
  refuse_if_unsafe();
  return nullptr;
}

// Work that is already queued may use the memory, so the free waits for it.
void free_after_work(mapping& doomed, const std::shared_ptr<context>& current) {
  const std::uint64_t begin = doomed.begin;
  const std::uint64_t buffer_id = doomed.buffer_id;
  const std::shared_ptr<context> owner = doomed.owner;
  doomed.freeable = false;
  if (current) wait_until_idle(*current);
  if (owner) wait_until_idle(*owner);
  const mapping* still = addresses().starting_at(begin);
  if (still == nullptr || still->buffer_id != buffer_id) return;
  if (still->kind == memory_kind::pooled) {
    release_pooled(begin);
  } else {
    addresses().remove(begin);
  }
}

const mapping& host_memory_at(const void* pointer) {
  require_context();
  const mapping* found = addresses().containing(address_of(pointer));
  require(found != nullptr && found->is_host_memory(), "the pointer is not to pinned memory");
  return *found;
}

template <class T>
void store(void* destination, T value) {
  require(destination != nullptr, "a required pointer is null");
  std::memcpy(destination, &value, sizeof(T));
}

// With no mapping, every attribute is zero.
void read_attribute(void* data, CUpointer_attribute attribute, std::uint64_t address, const mapping* found) {
  const mapping nothing;
  const mapping& at = found != nullptr ? *found : nothing;
  const bool known = found != nullptr;
  const bool is_mapped = at.kind == memory_kind::mapped;
  const auto range = is_mapped ? addresses().reservation_at(address) : std::pair(at.begin, at.size);
  const CUmemAllocationProp properties =
      is_mapped && at.memory ? at.memory->about().properties : CUmemAllocationProp{};
  const bool plain = known && at.kind == memory_kind::device;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return store<CUcontext>(data, at.owner ? at.owner->handle() : nullptr);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return store<unsigned>(data, !known                ? 0
                                   : at.is_host_memory() ? CU_MEMORYTYPE_HOST
                                                         : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return store<CUdeviceptr>(data, known ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return store<std::uint64_t>(data, at.has_host_address() ? address : 0);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: return store<unsigned>(data, at.sync_memops);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return store(data, at.buffer_id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return store<unsigned>(data, at.kind == memory_kind::managed);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return store<int>(data, known ? at.device : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: return store<unsigned>(data, plain);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return store(data, range.first);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return store(data, range.second);
    case CU_POINTER_ATTRIBUTE_MAPPED: return store<unsigned>(data, at.memory != nullptr);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return store<unsigned>(data, properties.requestedHandleTypes);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      return store<unsigned>(data, plain || properties.allocFlags.gpuDirectRDMACapable != 0);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      return store<unsigned>(data, known ? at.access_from(*current_context()) : 0);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: return store<CUmemoryPool>(data, at.pool);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: return store(data, at.size);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: return store(data, at.begin);
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      return store<std::uint64_t>(data, at.memory ? at.memory->about().token : 0);
    case CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE: return store<unsigned>(data, 0);
    default: fail(CUDA_ERROR_INVALID_VALUE, "no such pointer attribute");
  }
}

}  // namespace

namespace api {

void mem_get_info(std::size_t* free, std::size_t* total) {
  set_if_given(free, settings().memory - memory_charge::used(current_context()->device));
  set_if_given(total, settings().memory);
}

void mem_alloc(CUdeviceptr* address, std::size_t size) {
  const auto current = context_for_allocation();
  CUdeviceptr& result = given(address);
  require(size != 0, "the size is 0");
  auto memory = physical_memory::on_device(current->device, size, true);
  result = addresses().add({memory_kind::device, size, std::move(memory), current, current->device}).begin;
}

void mem_alloc_pitch(CUdeviceptr* address, std::size_t* pitch, std::size_t width, std::size_t height,
                     unsigned element_size) {
  require(element_size == 4 || element_size == 8 || element_size == 16,
          "the element size must be 4, 8 or 16");
  require(width <= INT32_MAX && height <= UINT32_MAX, "too large", CUDA_ERROR_OUT_OF_MEMORY);
  given(pitch) = round_up(width, 512);
  mem_alloc(address, *pitch * height);
}

void mem_alloc_managed(CUdeviceptr* address, std::size_t size, unsigned flags) {
  const auto current = context_for_allocation();
  CUdeviceptr& result = given(address);
  require(size != 0, "the size is 0");
  require(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST, "unknown flags");
  result = allocate_on_host(memory_kind::managed, size, current).begin;
}

void mem_free(CUdeviceptr address) {
  const auto current = context_for_free();
  if (address == 0) return;
  mapping* found = addresses().starting_at(address);
  require(found != nullptr && found->freeable &&
              (found->kind == memory_kind::device || found->kind == memory_kind::pooled ||
               found->kind == memory_kind::managed),
          "no allocation starts at the address");
  free_after_work(*found, current);
}

void mem_get_address_range(CUdeviceptr* base, std::size_t* size, CUdeviceptr address) {
  require_context();
  const mapping* found = addresses().containing(address);
  require(found != nullptr, "the address is in no allocation", CUDA_ERROR_NOT_FOUND);
  set_if_given(base, found->begin);
  set_if_given(size, found->size);
}

void mem_host_alloc(void** pointer, std::size_t size, unsigned flags) {
  const auto current = context_for_allocation();
  given(pointer) = nullptr;
  require(flags < 2 * CU_MEMHOSTALLOC_WRITECOMBINED, "unknown flags");
  if (size == 0) return;
  mapping& added = allocate_on_host(memory_kind::pinned, size, current);
  added.host_flags = flags | CU_MEMHOSTALLOC_DEVICEMAP;
  *pointer = added.memory->bytes();
}

void mem_alloc_host(void** pointer, std::size_t size) { mem_host_alloc(pointer, size, 0); }

void mem_free_host(void* pointer) {
  const auto current = context_for_free();
  if (pointer == nullptr) return;
  mapping* found = addresses().starting_at(address_of(pointer));
  require(found != nullptr && found->freeable && found->kind == memory_kind::pinned,
          "no pinned allocation starts at the address");
  free_after_work(*found, current);
}

void mem_host_register(void* pointer, std::size_t size, unsigned flags) {
  const auto current = context_for_allocation();
  require(size != 0 && flags < 2 * CU_MEMHOSTREGISTER_READ_ONLY, "the size is 0, or the flags are unknown");
  if (has(quirk::registering_waits)) wait_until_idle(*current);
  require(addresses().is_pageable(address_of(pointer), size), "the range is not host memory");
  require(!addresses().overlaps_mapping(address_of(pointer), size), "part of the range is pinned already",
          CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  addresses()
      .add({memory_kind::registered, size, physical_memory::borrowed(pointer, size), current, current->device,
            address_of(pointer)})
      .host_flags = flags | CU_MEMHOSTREGISTER_DEVICEMAP;
}

void mem_host_unregister(void* pointer) {
  const auto current = context_for_allocation();
  mapping* found = addresses().starting_at(address_of(pointer));
  require(found != nullptr && found->freeable && found->kind == memory_kind::registered,
          "no registered range starts at the address", CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  free_after_work(*found, current);
}

void mem_host_get_device_pointer(CUdeviceptr* address, void* pointer, unsigned flags) {
  host_memory_at(pointer);
  require(flags == 0, "the flags must be 0");
  given(address) = address_of(pointer);
}

void mem_host_get_flags(unsigned* flags, void* pointer) { given(flags) = host_memory_at(pointer).host_flags; }

void pointer_get_attribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  const mapping* found = addresses().known_at(address);
  require(found != nullptr, "the address is in no allocation");
  require(attribute != CU_POINTER_ATTRIBUTE_HOST_POINTER || found->has_host_address(),
          "it has no host address");
  read_attribute(data, attribute, address, found);
}

void pointer_get_attributes(unsigned count, CUpointer_attribute* attributes, void** data,
                            CUdeviceptr address) {
  require(count != 0 && attributes != nullptr && data != nullptr, "no attributes are asked for");
  const mapping* found = addresses().known_at(address);
  for (unsigned at = 0; at < count; ++at) read_attribute(data[at], attributes[at], address, found);
}

void pointer_set_attribute(const void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  mapping* found = addresses().containing(address);
  require(found != nullptr, "the address is in no allocation");
  require(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, "only SYNC_MEMOPS can be set");
  require(found->kind != memory_kind::mapped, "VMM memory has no SYNC_MEMOPS", CUDA_ERROR_NOT_SUPPORTED);
  found->sync_memops = given(static_cast<const unsigned char*>(value)) != 0;
}

void tensor_map_encode_tiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                             const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                             const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                             CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                             CUtensorMapFloatOOBfill fill) {
  require_context();
  require(has_clusters(), "tensor maps need compute capability 9.0", CUDA_ERROR_NOT_SUPPORTED);
  require(map != nullptr && address_of(map) % 64 == 0, "the map must be aligned to 64 bytes");
  require(address != nullptr && address_of(address) % 16 == 0, "the address must be aligned to 16 bytes");
  require(rank >= 1 && rank <= 5, "the rank must be from 1 to 5");
  require(
      sizes != nullptr && box != nullptr && element_strides != nullptr && (rank == 1 || strides != nullptr),
      "a required pointer is null");
  std::array<std::uint64_t, 16> words{address_of(address),
                                      rank | std::uint64_t{type} << 8 | std::uint64_t{interleave} << 16 |
                                          std::uint64_t{swizzle} << 24 | std::uint64_t{promotion} << 32 |
                                          std::uint64_t{fill} << 40};
  for (unsigned axis = 0; axis < rank; ++axis) {
    require(sizes[axis] >= 1 && sizes[axis] <= 1ULL << 32, "a dimension is out of range");
    require(box[axis] >= 1 && box[axis] <= 256, "a box dimension is out of range");
    require(element_strides[axis] >= 1 && element_strides[axis] <= 8, "an element stride is out of range");
    words[2 + axis] =
        (sizes[axis] - 1) | std::uint64_t{box[axis] - 1} << 48 | std::uint64_t{element_strides[axis]} << 56;
    if (axis + 1 == rank) break;
    require(strides[axis] % 16 == 0 && strides[axis] < 1ULL << 40, "a stride is unaligned or too large");
    words[7 + axis] = strides[axis];
  }
  static_assert(sizeof words == sizeof *map);
  std::memcpy(map, words.data(), sizeof words);
}

void tensor_map_replace_address(CUtensorMap* map, void* address) {
  require_context();
  require(address != nullptr && address_of(address) % 16 == 0, "the address must be aligned to 16 bytes");
  store(map, address);
}

}  // namespace api
}  // namespace medusa::emulator
