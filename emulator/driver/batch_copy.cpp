// Batches of copies. A batch promises no order, so its last copy runs first.

#include <ranges>

#include "emulator/driver/capture.hpp"

namespace medusa::emulator {
namespace {

void check_order(CUmemcpySrcAccessOrder order) {
  require(order >= CU_MEMCPY_SRC_ACCESS_ORDER_STREAM && order <= CU_MEMCPY_SRC_ACCESS_ORDER_ANY,
          "the source's access order is invalid");
}

CUDA_MEMCPY3D shape_of(const CUDA_MEMCPY3D_BATCH_OP& copy) {
  if (copy.src.type != CU_MEMCPY_OPERAND_TYPE_POINTER || copy.dst.type != CU_MEMCPY_OPERAND_TYPE_POINTER)
    not_emulated("copies to and from arrays");
  const auto or_packed = [](std::size_t length, std::size_t packed) { return length != 0 ? length : packed; };
  const auto& from = copy.src.op.ptr;
  const auto& to = copy.dst.op.ptr;
  return {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
          .srcDevice = from.ptr,
          .srcPitch = or_packed(from.rowLength, copy.extent.width),
          .srcHeight = or_packed(from.layerHeight, copy.extent.height),
          .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
          .dstDevice = to.ptr,
          .dstPitch = or_packed(to.rowLength, copy.extent.width),
          .dstHeight = or_packed(to.layerHeight, copy.extent.height),
          .WidthInBytes = copy.extent.width,
          .Height = copy.extent.height,
          .Depth = copy.extent.depth};
}

}  // namespace

namespace api {

using std::size_t;

void memcpy_3d_batch_async_v1(size_t count, CUDA_MEMCPY3D_BATCH_OP* copies, size_t* failed,
                              unsigned long long flags, CUstream in) {
  set_if_given(failed, SIZE_MAX);
  require(count != 0 && copies != nullptr && flags == 0, "the batch is empty, or the flags are not 0");
  const auto target = stream_for_work(in);
  require(target != target->owner->legacy_stream, "a batch cannot use the legacy stream");
  if (target->capturing) not_emulated("capturing a batch of copies");
  std::vector<shared_work> checked;
  bool waits = false;
  for (size_t at = 0; at < count; ++at) {
    set_if_given(failed, at);
    check_order(copies[at].srcAccessOrder);
    const auto copy = make_copy(shape_of(copies[at]), target->owner);
    waits |= copy->to_pageable || copies[at].srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL;
    checked.push_back(copy);
  }
  set_if_given(failed, SIZE_MAX);
  for (const shared_work& copy : std::views::reverse(checked)) target->submit(copy);
  if (waits) target->synchronize();
}

void memcpy_3d_batch_async(size_t count, CUDA_MEMCPY3D_BATCH_OP* copies, unsigned long long flags,
                           CUstream in) {
  memcpy_3d_batch_async_v1(count, copies, nullptr, flags, in);
}

void memcpy_batch_async_v1(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                           CUmemcpyAttributes* attributes, size_t* first_copies, size_t attribute_count,
                           size_t* failed, CUstream in) {
  set_if_given(failed, SIZE_MAX);
  require(to != nullptr && from != nullptr && sizes != nullptr && attributes != nullptr,
          "a required pointer is null");
  require(attribute_count != 0 && attribute_count <= count && given(first_copies) == 0,
          "the first attributes must be for the first copy");
  std::vector<CUDA_MEMCPY3D_BATCH_OP> copies(count);
  size_t current = 0;
  for (size_t at = 0; at < count; ++at) {
    if (current + 1 < attribute_count && first_copies[current + 1] == at) ++current;
    copies[at] = {{CU_MEMCPY_OPERAND_TYPE_POINTER, {.ptr = {from[at]}}},
                  {CU_MEMCPY_OPERAND_TYPE_POINTER, {.ptr = {to[at]}}},
                  {sizes[at], 1, 1},
                  attributes[current].srcAccessOrder};
  }
  require(current + 1 == attribute_count, "the attributes' indices must increase, and lie in the batch");
  memcpy_3d_batch_async_v1(count, copies.data(), failed, 0, in);
}

void memcpy_batch_async(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                        CUmemcpyAttributes* attributes, size_t* first_copies, size_t attribute_count,
                        CUstream in) {
  memcpy_batch_async_v1(to, from, sizes, count, attributes, first_copies, attribute_count, nullptr, in);
}

}  // namespace api
}  // namespace medusa::emulator
