// Allocations, pinned memory, copies, fills and legacy IPC.

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <numeric>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

using Memory = driver_test;
using bytes = std::vector<unsigned char>;

// Attributes are of several widths, so this starts from zero.
std::uint64_t pointer_attribute(CUpointer_attribute which, CUdeviceptr address) {
  std::uint64_t value = 0;
  OK(cuPointerGetAttribute(&value, which, address));
  return value;
}

bytes download(CUdeviceptr address, std::size_t size) {
  bytes result(size);
  OK(cuCtxSynchronize());
  OK(cuMemcpyDtoH(result.data(), address, size));
  return result;
}

TEST_F(Memory, AllocationsAreAlignedTo256Bytes) {
  for (const std::size_t size : {1, 100, 257, 70'000, 3'000'000}) EXPECT_EQ(allocate(size) % 256, 0U) << size;
  observe("distance between two 1-byte allocations", static_cast<long long>(-allocate(1) + allocate(1)));
}

TEST_F(Memory, BadSizesAndAddressesAreErrors) {
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemAlloc(&address, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemAlloc(&address, std::size_t{1} << 44), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(cuMemFree(word + 16), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemFree(0), CUDA_SUCCESS);
  OK(cuMemAlloc(&address, 4 * mebibyte));
  OK(cuMemFree(address));
  EXPECT_EQ(cuMemFree(address), CUDA_ERROR_INVALID_VALUE);
}

// Other programs may be using the GPU, so this allows for half of the size either way.
TEST_F(Memory, FreeMemoryFollowsAllocations) {
  constexpr std::size_t size = 512 * mebibyte;
  const std::size_t before = free_memory();
  CUdeviceptr address = 0;
  OK(cuMemAlloc(&address, size));
  EXPECT_LT(free_memory(), before - size / 2);
  OK(cuMemFree(address));
  EXPECT_GT(free_memory(), before - size / 2);
}

TEST_F(Memory, AnInteriorPointerNamesItsAllocation) {
  const CUdeviceptr base = allocate(1000);
  CUdeviceptr found = 0;
  std::size_t size = 0;
  OK(cuMemGetAddressRange(&found, &size, base + 999));
  EXPECT_EQ(found, base);
  EXPECT_EQ(size, 1000U);
  EXPECT_EQ(pointer_attribute(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, base + 999), base);
  EXPECT_EQ(pointer_attribute(CU_POINTER_ATTRIBUTE_RANGE_SIZE, base + 999), 1000U);
  EXPECT_EQ(pointer_attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, base), CU_MEMORYTYPE_DEVICE);
  EXPECT_EQ(pointer_attribute(CU_POINTER_ATTRIBUTE_CONTEXT, base), reinterpret_cast<std::uint64_t>(context));
  EXPECT_EQ(pointer_attribute(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, base), 1U);
  EXPECT_NE(pointer_attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, base),
            pointer_attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, word));
}

TEST_F(Memory, PlainAllocationsAreNotVirtualMemory) {
  CUmemGenericAllocationHandle handle = 0;
  const CUresult status = cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(word));
  observe("cuMemRetainAllocationHandle on cuMemAlloc's memory", status);
  EXPECT_NE(status, CUDA_SUCCESS);
  const unsigned on = 1;
  OK(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, word));
  EXPECT_EQ(pointer_attribute(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, word), 1U);
}

TEST_F(Memory, PageableMemoryIsAnErrorToOneQueryAndZeroToTheOther) {
  unsigned type = 99;
  const auto address = reinterpret_cast<CUdeviceptr>(&type);
  CUpointer_attribute which = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  void* data = &type;
  EXPECT_EQ(cuPointerGetAttribute(data, which, address), CUDA_ERROR_INVALID_VALUE);
  OK(cuPointerGetAttributes(1, &which, &data, address));
  EXPECT_EQ(type, 0U);
}

TEST_F(Memory, TheHostCannotReadDeviceMemory) {
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  EXPECT_EQ(::write(ends[1], reinterpret_cast<void*>(word), 4), -1);
  EXPECT_EQ(errno, EFAULT);
  for (const int end : ends) close(end);
}

TEST_F(Memory, FreeWaitsForQueuedWork) {
  CUdeviceptr address = 0;
  OK(cuMemAlloc(&address, 4 * mebibyte));
  const gate held(stream, 0.05);
  OK(launch(store, address, 1));
  OK(cuMemFree(address));
  EXPECT_TRUE(held.passed());
  OK(cuStreamSynchronize(stream));
}

TEST_F(Memory, PitchedRowsAreAligned) {
  CUdeviceptr address = 0;
  std::size_t pitch = 0;
  OK(cuMemAllocPitch(&address, &pitch, 100, 3, 4));
  observe("pitch of 100-byte rows", static_cast<long long>(pitch));
  EXPECT_GE(pitch, 100U);
  EXPECT_EQ(512 % pitch, 0U);
  OK(cuMemFree(address));
}

TEST_F(Memory, KernelsReachPinnedMemoryAtItsHostAddress) {
  unsigned* pinned = allocate_pinned(4);
  CUdeviceptr address = 0;
  OK(cuMemHostGetDevicePointer(&address, pinned, 0));
  EXPECT_EQ(address, reinterpret_cast<CUdeviceptr>(pinned));
  EXPECT_EQ(pointer_attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address), CU_MEMORYTYPE_HOST);
  OK(launch(store, address, 7));
  OK(cuStreamSynchronize(stream));
  EXPECT_EQ(*pinned, 7U);
}

TEST_F(Memory, ARegisteredMappingWorksAsPinnedMemory) {
  if (attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) == 0) {
    GTEST_SKIP() << "registered memory has other addresses on this device";
  }
  constexpr std::size_t size = 1 << 16;
  constexpr unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  auto* host =
      static_cast<unsigned*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  at_end([=] { munmap(host, size); });
  OK(cuMemHostRegister(host, size, flags));
  EXPECT_EQ(cuMemHostRegister(host, size, flags), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  CUdeviceptr address = 0;
  OK(cuMemHostGetDevicePointer(&address, host + 1, 0));
  EXPECT_EQ(address, reinterpret_cast<CUdeviceptr>(host + 1));
  OK(launch(store, address, 7));
  OK(cuStreamSynchronize(stream));
  EXPECT_EQ(host[1], 7U);
  OK(cuMemHostUnregister(host));
  EXPECT_EQ(cuMemHostUnregister(host), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

TEST_F(Memory, ManagedMemoryIsSeenByBothSides) {
  if (attribute(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY) == 0) GTEST_SKIP() << "no managed memory";
  CUdeviceptr address = 0;
  OK(cuMemAllocManaged(&address, 4, CU_MEM_ATTACH_GLOBAL));
  *reinterpret_cast<unsigned*>(address) = 4;
  OK(launch(append, address, 2));
  OK(cuStreamSynchronize(stream));
  EXPECT_EQ(*reinterpret_cast<unsigned*>(address), 42U);
  EXPECT_EQ(pointer_attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED, address), 1U);
  OK(cuMemFree(address));
}

TEST_F(Memory, StreamOrderedMemoryLastsUntilTheStreamReachesItsFree) {
  CUdeviceptr address = 0;
  OK(cuMemAllocAsync(&address, 64, stream));
  CUmemoryPool pool = nullptr;
  OK(cuDeviceGetDefaultMemPool(&pool, 0));
  EXPECT_EQ(pointer_attribute(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, address),
            reinterpret_cast<std::uint64_t>(pool));
  gate held(stream);
  OK(launch(store, address, 7));
  OK(cuMemcpyDtoDAsync(word, address, 4, stream));
  OK(cuMemFreeAsync(address, stream));
  held.open();
  EXPECT_EQ(read(word), 7U);
}

TEST_F(Memory, FreeAsyncAcceptsAPlainAllocation) {
  CUdeviceptr address = 0;
  OK(cuMemAlloc(&address, 64));
  EXPECT_EQ(cuMemFreeAsync(address, stream), CUDA_SUCCESS);
}

TEST_F(Memory, ACopyReadsPageableMemoryBeforeItReturns) {
  unsigned value = 7;
  const gate held(stream, 0.05);
  OK(cuMemcpyHtoDAsync(word, &value, sizeof value, stream));
  value = 8;
  EXPECT_EQ(read(word), 7U);
}

TEST_F(Memory, ACopyReadsPinnedMemoryWhenItRuns) {
  unsigned* pinned = allocate_pinned(4);
  *pinned = 7;
  gate held(stream);
  OK(cuMemcpyHtoDAsync(word, pinned, 4, stream));
  *pinned = 8;
  held.open();
  EXPECT_EQ(read(word), 8U);
}

TEST_F(Memory, ACopyPastTheEndIsRefused) {
  const bytes source(8 * mebibyte);
  EXPECT_EQ(cuMemcpyHtoD(allocate(4 * mebibyte), source.data(), source.size()), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Memory, FillsWriteOnlyTheirRows) {
  OK(cuMemsetD8(word, 1, 16));
  OK(cuMemsetD2D16(word + 2, 8, 0x0302, 2, 2));
  EXPECT_EQ(download(word, 16), (bytes{1, 1, 2, 3, 2, 3, 1, 1, 1, 1, 2, 3, 2, 3, 1, 1}));
  OK(cuMemsetD32Async(word, 0x04030201, 3, stream));
  EXPECT_EQ(download(word + 4, 10), (bytes{1, 2, 3, 4, 1, 2, 3, 4, 2, 3}));
}

TEST_F(Memory, CopiesFollowPitchesAndOffsets) {
  bytes source(4 * 3 * 2);
  std::iota(source.begin(), source.end(), 0);
  const CUDA_MEMCPY3D box{.srcXInBytes = 1,
                          .srcY = 1,
                          .srcMemoryType = CU_MEMORYTYPE_HOST,
                          .srcHost = source.data(),
                          .srcPitch = 4,
                          .srcHeight = 3,
                          .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                          .dstDevice = word,
                          .dstPitch = 2,
                          .dstHeight = 2,
                          .WidthInBytes = 2,
                          .Height = 2,
                          .Depth = 2};
  OK(cuMemcpy3D(&box));
  EXPECT_EQ(download(word, 8), (bytes{5, 6, 9, 10, 17, 18, 21, 22}));
  bytes column(4);
  const CUDA_MEMCPY2D rectangle{.srcXInBytes = 1,
                                .srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                .srcDevice = word,
                                .srcPitch = 2,
                                .dstMemoryType = CU_MEMORYTYPE_HOST,
                                .dstHost = column.data(),
                                .dstPitch = 1,
                                .WidthInBytes = 1,
                                .Height = 4};
  OK(cuMemcpy2DUnaligned(&rectangle));
  EXPECT_EQ(column, (bytes{6, 10, 18, 22}));
}

TEST_F(Memory, ATensorMapHoldsItsAddressAsAPlainWord) {
  if (attribute(CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED) == 0) GTEST_SKIP() << "no tensor maps";
  const CUdeviceptr tensor = allocate(64 * 64 * 4);
  const cuuint64_t sizes[] = {64, 64};
  const cuuint64_t strides[] = {256};
  const cuuint32_t box[] = {16, 16};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  OK(cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, reinterpret_cast<void*>(tensor), sizes,
                            strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                            CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  EXPECT_EQ(map.opaque[0], tensor);
}

TEST_F(Memory, AnIpcHandleIsStableAndNotForItsOwnProcess) {
  CUipcMemHandle first{};
  CUipcMemHandle second{};
  OK(cuIpcGetMemHandle(&first, word));
  OK(cuIpcGetMemHandle(&second, word));
  EXPECT_EQ(std::memcmp(&first, &second, sizeof first), 0);
  CUdeviceptr opened = 0;
  const CUresult status = cuIpcOpenMemHandle(&opened, first, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  observe("opening one's own IPC handle", status);
  EXPECT_NE(status, CUDA_SUCCESS);
}

TEST_F(Memory, AnotherProcessOpensAnIpcHandle) {
  CUipcMemHandle handle{};
  if (is_child()) {
    read_file(std::getenv("HANDLE_FILE")).copy(handle.reserved, sizeof handle);
    CUdeviceptr opened = 0;
    CUdeviceptr again = 0;
    OK(cuIpcOpenMemHandle(&opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    OK(cuIpcOpenMemHandle(&again, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    EXPECT_EQ(again, opened);
    OK(cuIpcCloseMemHandle(again));
    OK(launch(append, opened, 2));
    OK(cuStreamSynchronize(stream));
    OK(cuIpcCloseMemHandle(opened));
    return;
  }
  const CUdeviceptr shared = allocate(4 * mebibyte);
  write(shared, 4);
  OK(cuIpcGetMemHandle(&handle, shared));
  const temporary_folder folder;
  write_file(folder / "handle", {handle.reserved, sizeof handle});
  expect_child_passes({{"HANDLE_FILE", folder / "handle"}});
  EXPECT_EQ(read(shared), 42U);
}

}  // namespace
}  // namespace medusa::testing
