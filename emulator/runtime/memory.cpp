// Allocations and pointers. Unlike the driver, the runtime accepts a size of zero and a null to free.

#include <iterator>

#include "emulator/runtime/driver.hpp"
#include "emulator/runtime/registry.hpp"

// It returns no status, so it cannot refuse as the other calls for arrays do.
MEDUSA_EXPORTED cudaChannelFormatDesc cudaCreateChannelDesc(int x, int y, int z, int w,
                                                            cudaChannelFormatKind kind) {
  return {x, y, z, w, kind};
}

namespace medusa::emulator::runtime::api {

void allocate(void** pointer, size_t size) {
  given(pointer) = nullptr;
  if (size != 0) DRIVER(cuMemAlloc, 3020)(pointer, size);
}

void allocate_managed(void** pointer, size_t size, unsigned flags) {
  given(pointer) = nullptr;
  if (size != 0) DRIVER(cuMemAllocManaged, 6000)(pointer, size, flags);
}

void allocate_pitch(void** pointer, size_t* pitch, size_t width, size_t height) {
  given(pointer) = nullptr;
  given(pitch) = 0;
  if (width != 0 && height != 0) DRIVER(cuMemAllocPitch, 3020)(pointer, pitch, width, height, 4);
}

void allocate_3d(cudaPitchedPtr* pointer, cudaExtent extent) {
  given(pointer) = {nullptr, 0, extent.width, extent.height};
  allocate_pitch(&pointer->ptr, &pointer->pitch, extent.width, extent.height * extent.depth);
}

void allocate_pinned(void** pointer, size_t size, unsigned flags) {
  given(pointer) = nullptr;
  if (size != 0) DRIVER(cuMemHostAlloc, 2020)(pointer, size, flags);
}

void allocate_pinned(void** pointer, size_t size) { allocate_pinned(pointer, size, cudaHostAllocDefault); }

void release(void* pointer) {
  if (pointer != nullptr) DRIVER(cuMemFree, 3020)(pointer);
}

void release_async(void* pointer, cudaStream_t stream) {
  if (pointer != nullptr) DRIVER(cuMemFreeAsync, 11020)(pointer, stream);
}

void release_pinned(void* pointer) {
  if (pointer != nullptr) DRIVER(cuMemFreeHost, 2000)(pointer);
}

void get_symbol_address(void** pointer, const void* symbol) {
  given(pointer) = same_as<void*>(variable_of(symbol).address);
}

void get_symbol_size(size_t* size, const void* symbol) { given(size) = variable_of(symbol).size; }

// CUDA 12's struct ends after these four fields.
void pointer_get_attributes(cudaPointerAttributes* attributes, const void* pointer) {
  cudaPointerAttributes& into = given(attributes);
  unsigned type = 0;
  unsigned managed = 0;
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                 CU_POINTER_ATTRIBUTE_HOST_POINTER};
  void* answers[] = {&type, &managed, &into.device, &into.devicePointer, &into.hostPointer};
  DRIVER(cuPointerGetAttributes, 7000)(std::size(asked), &asked[0], &answers[0], pointer);
  into.type = managed != 0 ? cudaMemoryTypeManaged : static_cast<cudaMemoryType>(type);
  if (into.type != cudaMemoryTypeUnregistered) return;
  into.device = cudaInvalidDeviceId;
  into.devicePointer = nullptr;
  into.hostPointer = const_cast<void*>(pointer);
}

}  // namespace medusa::emulator::runtime::api
