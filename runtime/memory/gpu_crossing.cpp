#include "runtime/memory/gpu_crossing.hpp"

#include <array>

namespace medusa {
namespace {

bool has_several_gpus() {
  static constinit std::atomic<int> count = 0;
  if (int found = 0; count == 0 && MEDUSA_TRY(cuDeviceGetCount, &found) == CUDA_SUCCESS) count = found;
  return count > 1;
}

bool may_be_on_device(const transfer_side& side) {
  return side.type == CU_MEMORYTYPE_DEVICE || side.type == CU_MEMORYTYPE_UNIFIED;
}

}  // namespace

gpu_crossing::gpu_crossing(memory_manager& memory, const device_table& devices, const transfer& work)
    : memory_(memory), work_(work) {
  // An empty copy counts too, since the driver may check access before it looks at the size.
  if (!has_several_gpus()) return;
  to_ = find_in_medusa(devices, work.to);
  from_ = find_in_medusa(devices, work.from);
  if (to_.is_medusas && !from_.is_medusas) from_ = ask_driver(work.from);
  if (from_.is_medusas && !to_.is_medusas) to_ = ask_driver(work.to);
}

gpu_crossing::location gpu_crossing::find_in_medusa(const device_table& devices,
                                                    const transfer_side& side) const {
  const std::optional<extent> holder =
      may_be_on_device(side) ? memory_.extents().find(side.base) : std::nullopt;
  if (!holder || (holder->kind != memory_kind::device && holder->kind != memory_kind::imported)) return {};
  return {devices.at(holder->device).ordinal, devices.context_or_null(holder->device), true,
          holder->kind == memory_kind::imported};
}

gpu_crossing::location gpu_crossing::ask_driver(const transfer_side& side) {
  if (!may_be_on_device(side)) return {};
  CUcontext context = nullptr;
  unsigned type = 0;
  int ordinal = 0;
  std::array attributes{CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 3> values{&context, &type, &ordinal};
  MEDUSA_TRY(cuPointerGetAttributes, attributes.size(), attributes.data(), values.data(), side.base);
  return type == CU_MEMORYTYPE_DEVICE ? location{ordinal, context} : location{};
}

bool gpu_crossing::is_needed() const { return to_.ordinal && from_.ordinal && to_.ordinal != from_.ordinal; }

CUresult gpu_crossing::copy_as_peers(CUstream stream) const {
  const auto& [to, from, width, height, depth] = work_;
  if (height == 1 && depth == 1 && stream == nullptr)
    return MEDUSA_TRY(cuMemcpyPeer, to.first_byte(), to_.context, from.first_byte(), from_.context, width);
  if (height == 1 && depth == 1) {
    return MEDUSA_TRY(cuMemcpyPeerAsync, to.first_byte(), to_.context, from.first_byte(), from_.context,
                      width, stream);
  }
  const CUDA_MEMCPY3D_PEER copy{.srcXInBytes = from.x,
                                .srcY = from.y,
                                .srcZ = from.z,
                                .srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                .srcDevice = from.base,
                                .srcContext = from_.context,
                                .srcPitch = from.pitch,
                                .srcHeight = from.height,
                                .dstXInBytes = to.x,
                                .dstY = to.y,
                                .dstZ = to.z,
                                .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                .dstDevice = to.base,
                                .dstContext = to_.context,
                                .dstPitch = to.pitch,
                                .dstHeight = to.height,
                                .WidthInBytes = width,
                                .Height = height,
                                .Depth = depth};
  return stream == nullptr ? MEDUSA_TRY(cuMemcpy3DPeer, &copy)
                           : MEDUSA_TRY(cuMemcpy3DPeerAsync, &copy, stream);
}

void gpu_crossing::allow_access() const {
  if (!is_needed()) return;
  if (to_.is_medusas) memory_.allow_copies(work_.to.base, *from_.ordinal);
  if (from_.is_medusas) memory_.allow_copies(work_.from.base, *to_.ordinal);
}

void gpu_crossing::allow_imports() const {
  CUdevice current = 0;
  if ((!to_.is_imported && !from_.is_imported) || MEDUSA_TRY(cuCtxGetDevice, &current) != CUDA_SUCCESS)
    return;
  if (to_.is_imported && to_.ordinal != current) memory_.allow_copies(work_.to.base, current);
  if (from_.is_imported && from_.ordinal != current) memory_.allow_copies(work_.from.base, current);
}

}  // namespace medusa
