#include "runtime/memory/transfer.hpp"

#include "runtime/driver/driver.hpp"

namespace medusa {
namespace {

// Returns count * step + rest, or UINT64_MAX if that overflows.
std::uint64_t multiply_and_add(std::uint64_t count, std::uint64_t step, std::uint64_t rest) {
  std::uint64_t result = 0;
  if (__builtin_mul_overflow(count, step, &result) || __builtin_add_overflow(result, rest, &result))
    return UINT64_MAX;
  return result;
}

std::uint64_t sum(std::uint64_t first, std::uint64_t second) { return multiply_and_add(1, first, second); }

std::uint64_t base_of(CUmemorytype type, const void* host, CUdeviceptr device) {
  if (type == CU_MEMORYTYPE_ARRAY) return 0;
  return type == CU_MEMORYTYPE_HOST ? address_of(host) : device;
}

// For CUDA_MEMCPY2D, CUDA_MEMCPY3D and CUDA_MEMCPY3D_PEER.
template <typename Copy>
transfer box_of(const Copy& copy) {
  transfer box{{copy.dstMemoryType, base_of(copy.dstMemoryType, copy.dstHost, copy.dstDevice), copy.dstPitch,
                0, copy.dstXInBytes, copy.dstY},
               {copy.srcMemoryType, base_of(copy.srcMemoryType, copy.srcHost, copy.srcDevice), copy.srcPitch,
                0, copy.srcXInBytes, copy.srcY},
               copy.WidthInBytes,
               copy.Height};
  if constexpr (requires { copy.Depth; }) {
    box.depth = copy.Depth;
    box.to.height = copy.dstHeight;
    box.to.z = copy.dstZ;
    box.from.height = copy.srcHeight;
    box.from.z = copy.srcZ;
  }
  return box;
}

// A row length or a layer height of zero means that the rows or layers are packed.
transfer_side side_of(const CUmemcpy3DOperand& operand, const CUextent3D& extent) {
  if (operand.type != CU_MEMCPY_OPERAND_TYPE_POINTER) return {CU_MEMORYTYPE_ARRAY};
  const auto& given = operand.op.ptr;
  return {CU_MEMORYTYPE_UNIFIED, given.ptr, given.rowLength != 0 ? given.rowLength : extent.width,
          given.layerHeight != 0 ? given.layerHeight : extent.height};
}

}  // namespace

range transfer::reach(const transfer_side& side) const {
  const std::uint64_t last_row =
      multiply_and_add(sum(side.z, depth - 1), side.height, sum(side.y, height - 1));
  return {side.base, multiply_and_add(last_row, side.pitch, sum(side.x, width))};
}

transfer_side side_at(CUdeviceptr address) { return {CU_MEMORYTYPE_UNIFIED, address}; }
transfer_side side_at(const void* pointer) { return {CU_MEMORYTYPE_HOST, address_of(pointer)}; }
transfer_side side_at(CUarray) { return {CU_MEMORYTYPE_ARRAY}; }

transfer fill_of(CUdeviceptr to, std::uint64_t element_size, std::uint64_t width, std::uint64_t height,
                 std::uint64_t pitch) {
  return {{CU_MEMORYTYPE_UNIFIED, to, pitch}, {}, multiply_and_add(width, element_size, 0), height};
}

transfer transfer_of(const CUDA_MEMCPY2D& copy) { return box_of(copy); }
transfer transfer_of(const CUDA_MEMCPY3D& copy) { return box_of(copy); }
transfer transfer_of(const CUDA_MEMCPY3D_PEER& copy) { return box_of(copy); }

transfer transfer_of(const CUDA_MEMSET_NODE_PARAMS& fill) {
  return fill_of(fill.dst, fill.elementSize, fill.width, fill.height, fill.pitch);
}

transfer transfer_of(const CUDA_MEMCPY3D_BATCH_OP& copy) {
  return {side_of(copy.dst, copy.extent), side_of(copy.src, copy.extent), copy.extent.width,
          copy.extent.height, copy.extent.depth};
}

transfer transfer_of(const CUgraphNodeParams& node) {
  if (node.type == CU_GRAPH_NODE_TYPE_MEMCPY) return box_of(node.memcpy.copyParams);
  if (node.type != CU_GRAPH_NODE_TYPE_MEMSET) return {};
  const CUDA_MEMSET_NODE_PARAMS_v2& fill = node.memset;
  return fill_of(fill.dst, fill.elementSize, fill.width, fill.height, fill.pitch);
}

}  // namespace medusa
