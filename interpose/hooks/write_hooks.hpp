// What a recorded stage does to the GPU's state besides launching kernels.
#pragma once

#include "capture/write_log.hpp"
#include "interpose/hooks/peer_hooks.hpp"
#include "interpose/hooks/side_effect_hooks.hpp"

namespace medusa {

// Each passes `status` on. A call with a stream may have been captured, and so not have run.
CUresult note_write(const call_site& site, CUresult status, const written_box& box);
CUresult note_write(const call_site& site, CUresult status, const written_box& box, CUstream stream);

inline std::uint64_t address_of(CUdeviceptr address) { return address; }

template <typename Function, typename To, typename From, typename... Stream>
CUresult on_copy(const original<Function>& real, To to, From from, std::size_t size, Stream... stream) {
  return note_write(real, real.call(to, from, size, stream...),
                    {.address = address_of(to), .width = size, .source = address_of(from)}, stream...);
}

template <typename Function, typename... Stream>
CUresult on_device_copy(const original<Function>& real, CUdeviceptr to, CUdeviceptr from, std::size_t size,
                        Stream... stream) {
  const std::optional<CUresult> crossed = copy_between_gpus(to, from, size, real.stream(CUstream{stream...}));
  return note_write(real, crossed ? *crossed : real.call(to, from, size, stream...),
                    {.address = to, .width = size, .source = from}, stream...);
}

template <typename Function, typename... Stream>
CUresult on_peer_copy(const original<Function>& real, CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                      CUcontext from_context, std::size_t size, Stream... stream) {
  return note_write(real, real.call(to, to_context, from, from_context, size, stream...),
                    {.address = to, .width = size, .source = from}, stream...);
}

// For CUDA_MEMCPY2D, CUDA_MEMCPY3D and CUDA_MEMCPY3D_PEER.
template <typename Function, typename Copy, typename... Stream>
CUresult on_box_copy(const original<Function>& real, const Copy* copy, Stream... stream) {
  const CUresult status = real.call(copy, stream...);
  if (status != CUDA_SUCCESS) return status;
  if (copy->dstMemoryType == CU_MEMORYTYPE_ARRAY) {
    return note_side_effect(real, side_effect::unrepeatable, status);
  }
  written_box box{copy->dstMemoryType == CU_MEMORYTYPE_HOST ? address_of(copy->dstHost) : copy->dstDevice,
                  copy->WidthInBytes, copy->Height, copy->dstPitch};
  box.address += copy->dstY * box.pitch + copy->dstXInBytes;
  if (copy->srcMemoryType == CU_MEMORYTYPE_ARRAY) {
    note_side_effect(real, side_effect::lasting,
                     status);  // Medusa cannot tell whether the array will hold the same in another start
  } else {
    box.source = copy->srcMemoryType == CU_MEMORYTYPE_HOST ? address_of(copy->srcHost) : copy->srcDevice;
    box.source += copy->srcY * copy->srcPitch + copy->srcXInBytes;
    box.source_pitch = copy->srcPitch;
  }
  if constexpr (requires { copy->Depth; }) {
    box.depth = copy->Depth;
    box.slice_pitch = copy->dstHeight * box.pitch;
    box.source_slice_pitch = copy->srcHeight * box.source_pitch;
    box.address += copy->dstZ * box.slice_pitch;
    box.source += copy->srcZ * box.source_slice_pitch;
  }
  return note_write(real, status, box, stream...);
}

template <typename Function, typename Value, typename... Stream>
CUresult on_fill(const original<Function>& real, CUdeviceptr to, Value value, std::size_t count,
                 Stream... stream) {
  return note_write(real, real.call(to, value, count, stream...), {to, count * sizeof value}, stream...);
}

template <typename Function, typename Value, typename... Stream>
CUresult on_box_fill(const original<Function>& real, CUdeviceptr to, std::size_t pitch, Value value,
                     std::size_t width, std::size_t height, Stream... stream) {
  return note_write(real, real.call(to, pitch, value, width, height, stream...),
                    {to, width * sizeof value, height, pitch}, stream...);
}

}  // namespace medusa
