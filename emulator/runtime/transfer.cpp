#include "emulator/runtime/transfer.hpp"

#include "emulator/runtime/device.hpp"
#include "emulator/runtime/driver.hpp"
#include "emulator/runtime/registry.hpp"

namespace medusa::emulator::runtime {
namespace {

struct direction {
  CUmemorytype from;
  CUmemorytype to;
};

// By cudaMemcpyKind.
constexpr direction directions[] = {{CU_MEMORYTYPE_HOST, CU_MEMORYTYPE_HOST},
                                    {CU_MEMORYTYPE_HOST, CU_MEMORYTYPE_DEVICE},
                                    {CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST},
                                    {CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_DEVICE},
                                    {CU_MEMORYTYPE_UNIFIED, CU_MEMORYTYPE_UNIFIED}};

direction direction_of(cudaMemcpyKind kind) {
  require(static_cast<unsigned>(kind) <= cudaMemcpyDefault, cudaErrorInvalidMemcpyDirection);
  return directions[kind];
}

cudaMemcpyKind kind_of(const CUDA_MEMCPY3D& copy) {
  for (int kind = 0; kind < cudaMemcpyDefault; ++kind) {
    if (directions[kind].from == copy.srcMemoryType && directions[kind].to == copy.dstMemoryType)
      return static_cast<cudaMemcpyKind>(kind);
  }
  return cudaMemcpyDefault;
}

void* inside_symbol(const void* symbol, size_t size, size_t offset, CUmemorytype side) {
  require(side != CU_MEMORYTYPE_HOST, cudaErrorInvalidMemcpyDirection);
  const device_variable variable = variable_of(symbol);
  require(offset <= variable.size && size <= variable.size - offset);
  return same_as<void*>(variable.address + offset);
}

CUDA_MEMCPY2D rectangle(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                        size_t height, cudaMemcpyKind kind) {
  require(height <= 1 || (width <= to_pitch && width <= from_pitch), cudaErrorInvalidPitchValue);
  const CUDA_MEMCPY3D ends = to_driver(linear_copy(to, from, width, kind));
  return {.srcMemoryType = ends.srcMemoryType,
          .srcHost = ends.srcHost,
          .srcDevice = ends.srcDevice,
          .srcPitch = from_pitch,
          .dstMemoryType = ends.dstMemoryType,
          .dstHost = ends.dstHost,
          .dstDevice = ends.dstDevice,
          .dstPitch = to_pitch,
          .WidthInBytes = width,
          .Height = height};
}

}  // namespace

CUDA_MEMCPY3D to_driver(const cudaMemcpy3DParms& copy) {
  if (copy.srcArray != nullptr || copy.dstArray != nullptr) not_emulated("arrays");
  const auto [from, to] = direction_of(copy.kind);
  return {.srcXInBytes = copy.srcPos.x,
          .srcY = copy.srcPos.y,
          .srcZ = copy.srcPos.z,
          .srcMemoryType = from,
          .srcHost = from == CU_MEMORYTYPE_HOST ? copy.srcPtr.ptr : nullptr,
          .srcDevice = from == CU_MEMORYTYPE_HOST ? 0 : same_as<CUdeviceptr>(copy.srcPtr.ptr),
          .srcPitch = copy.srcPtr.pitch,
          .srcHeight = copy.srcPtr.ysize,
          .dstXInBytes = copy.dstPos.x,
          .dstY = copy.dstPos.y,
          .dstZ = copy.dstPos.z,
          .dstMemoryType = to,
          .dstHost = to == CU_MEMORYTYPE_HOST ? copy.dstPtr.ptr : nullptr,
          .dstDevice = to == CU_MEMORYTYPE_HOST ? 0 : same_as<CUdeviceptr>(copy.dstPtr.ptr),
          .dstPitch = copy.dstPtr.pitch,
          .dstHeight = copy.dstPtr.ysize,
          .WidthInBytes = copy.extent.width,
          .Height = copy.extent.height,
          .Depth = copy.extent.depth};
}

cudaMemcpy3DParms from_driver(const CUDA_MEMCPY3D& copy) {
  const auto pointer = [](CUmemorytype type, const void* host, CUdeviceptr device) {
    return type == CU_MEMORYTYPE_HOST ? const_cast<void*>(host) : same_as<void*>(device);
  };
  return {.srcPos = {copy.srcXInBytes, copy.srcY, copy.srcZ},
          .srcPtr = {pointer(copy.srcMemoryType, copy.srcHost, copy.srcDevice), copy.srcPitch,
                     copy.WidthInBytes, copy.srcHeight},
          .dstPos = {copy.dstXInBytes, copy.dstY, copy.dstZ},
          .dstPtr = {pointer(copy.dstMemoryType, copy.dstHost, copy.dstDevice), copy.dstPitch,
                     copy.WidthInBytes, copy.dstHeight},
          .extent = {copy.WidthInBytes, copy.Height, copy.Depth},
          .kind = kind_of(copy)};
}

cudaMemcpy3DParms linear_copy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return {.srcPtr = {const_cast<void*>(from)}, .dstPtr = {to}, .extent = {size, 1, 1}, .kind = kind};
}

void* symbol_destination(const void* symbol, size_t size, size_t offset, cudaMemcpyKind kind) {
  return inside_symbol(symbol, size, offset, direction_of(kind).to);
}

void* symbol_source(const void* symbol, size_t size, size_t offset, cudaMemcpyKind kind) {
  return inside_symbol(symbol, size, offset, direction_of(kind).from);
}

namespace api {

void copy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  direction_of(kind);
  if (size == 0) return;
  switch (kind) {
    case cudaMemcpyHostToDevice: return DRIVER(cuMemcpyHtoD, 3020)(to, from, size);
    case cudaMemcpyDeviceToHost: return DRIVER(cuMemcpyDtoH, 3020)(to, from, size);
    case cudaMemcpyDeviceToDevice: return DRIVER(cuMemcpyDtoD, 3020)(to, from, size);
    default: return DRIVER(cuMemcpy, 4000)(to, from, size);
  }
}

void copy_async(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  direction_of(kind);
  if (size == 0) return;
  switch (kind) {
    case cudaMemcpyHostToDevice: return DRIVER(cuMemcpyHtoDAsync, 3020)(to, from, size, stream);
    case cudaMemcpyDeviceToHost: return DRIVER(cuMemcpyDtoHAsync, 3020)(to, from, size, stream);
    case cudaMemcpyDeviceToDevice: return DRIVER(cuMemcpyDtoDAsync, 3020)(to, from, size, stream);
    default: return DRIVER(cuMemcpyAsync, 4000)(to, from, size, stream);
  }
}

void copy_to_symbol(const void* symbol, const void* from, size_t size, size_t offset, cudaMemcpyKind kind) {
  copy(symbol_destination(symbol, size, offset, kind), from, size, kind);
}

void copy_from_symbol(void* to, const void* symbol, size_t size, size_t offset, cudaMemcpyKind kind) {
  copy(to, symbol_source(symbol, size, offset, kind), size, kind);
}

void copy_to_symbol_async(const void* symbol, const void* from, size_t size, size_t offset,
                          cudaMemcpyKind kind, cudaStream_t stream) {
  copy_async(symbol_destination(symbol, size, offset, kind), from, size, kind, stream);
}

void copy_from_symbol_async(void* to, const void* symbol, size_t size, size_t offset, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  copy_async(to, symbol_source(symbol, size, offset, kind), size, kind, stream);
}

void copy_peer(void* to, int to_device, const void* from, int from_device, size_t size) {
  DRIVER(cuMemcpyPeer, 4000)(to, primary_context(to_device), from, primary_context(from_device), size);
}

void copy_peer_async(void* to, int to_device, const void* from, int from_device, size_t size,
                     cudaStream_t stream) {
  DRIVER(cuMemcpyPeerAsync, 4000)(to, primary_context(to_device), from, primary_context(from_device), size,
                                  stream);
}

void copy_2d(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
             cudaMemcpyKind kind) {
  const CUDA_MEMCPY2D shape = rectangle(to, to_pitch, from, from_pitch, width, height, kind);
  DRIVER(cuMemcpy2DUnaligned, 3020)(&shape);
}

void copy_2d_async(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                   size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
  const CUDA_MEMCPY2D shape = rectangle(to, to_pitch, from, from_pitch, width, height, kind);
  DRIVER(cuMemcpy2DAsync, 3020)(&shape, stream);
}

void copy_3d(const cudaMemcpy3DParms* parameters) {
  const CUDA_MEMCPY3D shape = to_driver(given(parameters));
  DRIVER(cuMemcpy3D, 3020)(&shape);
}

void copy_3d_async(const cudaMemcpy3DParms* parameters, cudaStream_t stream) {
  const CUDA_MEMCPY3D shape = to_driver(given(parameters));
  DRIVER(cuMemcpy3DAsync, 3020)(&shape, stream);
}

void fill(void* to, int value, size_t size) {
  if (size != 0) DRIVER(cuMemsetD8, 3020)(to, value, size);
}

void fill_async(void* to, int value, size_t size, cudaStream_t stream) {
  if (size != 0) DRIVER(cuMemsetD8Async, 3020)(to, value, size, stream);
}

}  // namespace api
}  // namespace medusa::emulator::runtime
