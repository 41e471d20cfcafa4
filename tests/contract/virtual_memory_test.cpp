// The virtual memory management calls, on which repeatable addresses rest.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

#if defined(__SANITIZE_THREAD__)
constexpr CUdeviceptr fixed_base = 0x4000000000;
constexpr std::size_t large_range = std::size_t{64} << 30;
#else
constexpr CUdeviceptr fixed_base = 0x500000000000;
constexpr std::size_t large_range = std::size_t{4} << 40;
#endif

class VirtualMemory : public driver_test {
 protected:
  void SetUp() override {
    driver_test::SetUp();
    if (attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) == 0) GTEST_SKIP() << "no VMM";
  }

  CUdeviceptr mapped_granules(std::size_t count) {
    const CUdeviceptr base = reserve(count * granule());
    for (std::size_t at = 0; at < count; ++at) map_granule(base + at * granule());
    return base;
  }
};

TEST_F(VirtualMemory, TheGranuleDividesTwoMebibytes) {
  observe("granularity", static_cast<long long>(granule()));
  EXPECT_EQ(2 * mebibyte % granule(), 0U);
  const CUmemAllocationProp properties = device_memory();
  CUmemGenericAllocationHandle handle = 0;
  EXPECT_EQ(cuMemCreate(&handle, granule() / 2, &properties, 0), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(VirtualMemory, AHugeRangeIsReservedAtAFreeAddress) {
  ASSERT_EQ(reserve(large_range, fixed_base), fixed_base);
  const CUdeviceptr last = fixed_base + large_range - granule();
  map_granule(last);
  OK(launch(store, last, 7));
  EXPECT_EQ(read(last), 7U);
}

TEST_F(VirtualMemory, AReservedAddressGivesAnotherAndNoError) {
  const CUdeviceptr taken = reserve(granule());
  EXPECT_NE(reserve(granule(), taken), taken);
}

TEST_F(VirtualMemory, AnAddressThatTheHostMappedGivesAnother) {
  void* host = mmap(reinterpret_cast<void*>(fixed_base + (1 << 30) + large_range), 4096, PROT_READ,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  at_end([=] { munmap(host, 4096); });
  const CUdeviceptr hint = reinterpret_cast<CUdeviceptr>(host) / granule() * granule();
  EXPECT_NE(reserve(granule(), hint), hint);
}

TEST_F(VirtualMemory, TheHostCannotMapIntoAReservation) {
  void* inside = reinterpret_cast<void*>(reserve(granule()));
  void* host = mmap(inside, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT_NE(host, inside);
  munmap(host, 4096);
}

TEST_F(VirtualMemory, AFreedReservationCanBeMadeAgain) {
  CUdeviceptr address = 0;
  OK(cuMemAddressReserve(&address, large_range, 0, fixed_base, 0));
  OK(cuMemAddressFree(address, large_range));
  EXPECT_EQ(reserve(large_range, address), address);
}

TEST_F(VirtualMemory, MappingsAreWholeAndDoNotOverlap) {
  const CUdeviceptr base = reserve(2 * granule());
  const CUmemAllocationProp properties = device_memory();
  CUmemGenericAllocationHandle handle = 0;
  OK(cuMemCreate(&handle, 2 * granule(), &properties, 0));
  EXPECT_NE(cuMemMap(base, granule(), granule(), handle, 0), CUDA_SUCCESS);
  const CUresult partial = cuMemMap(base, granule(), 0, handle, 0);
  observe("mapping the first half of an allocation", partial);
  if (partial == CUDA_SUCCESS) OK(cuMemUnmap(base, granule()));
  OK(cuMemMap(base, 2 * granule(), 0, handle, 0));
  EXPECT_NE(cuMemMap(base, 2 * granule(), 0, handle, 0), CUDA_SUCCESS);
  EXPECT_NE(cuMemUnmap(base, granule()), CUDA_SUCCESS);
  OK(cuMemUnmap(base, 2 * granule()));
  OK(cuMemRelease(handle));
}

TEST_F(VirtualMemory, OneCallCoversAdjacentMappings) {
  const CUdeviceptr base = reserve(2 * granule());
  for (const CUdeviceptr address : {base, base + granule()}) {
    const CUmemGenericAllocationHandle handle = create_granule();
    OK(cuMemMap(address, granule(), 0, handle, 0));
    OK(cuMemRelease(handle));
  }
  set_access(base, 2 * granule());
  const CUdeviceptr seam = base + granule();
  const unsigned source[] = {1, 2};
  OK(cuMemsetD32Async(seam - 8, 9, 4, stream));
  OK(cuMemcpyHtoDAsync(seam - 4, source, sizeof source, stream));
  EXPECT_EQ((std::vector{read(seam - 8), read(seam - 4), read(seam), read(seam + 4)}),
            (std::vector<unsigned>{9, 1, 2, 9}));
  EXPECT_EQ(cuMemUnmap(base, 2 * granule()), CUDA_SUCCESS);
}

TEST_F(VirtualMemory, GraphNodesSpanAdjacentMappings) {
  const CUdeviceptr seam = mapped_granules(2) + granule();
  CUgraph graph = capture([&] {
    OK(cuMemsetD32Async(seam - 4, 9, 2, stream));
    OK(cuMemcpyDtoDAsync(word, seam - 4, 8, stream));
  });
  EXPECT_EQ(run(instantiate(graph)), 9U);
  EXPECT_EQ(read(word + 4), 9U);
}

TEST_F(VirtualMemory, AMappingKeepsItsMemoryAndCanGiveTheHandleBack) {
  const CUdeviceptr first = mapped_granules(1);
  write(first, 7);
  CUmemGenericAllocationHandle handle = 0;
  OK(cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(first + 100)));
  CUmemAllocationProp properties{};
  OK(cuMemGetAllocationPropertiesFromHandle(&properties, handle));
  EXPECT_EQ(properties.location.type, CU_MEM_LOCATION_TYPE_DEVICE);
  const CUdeviceptr second = reserve(granule());
  map_granule(second, handle);
  EXPECT_EQ(read(second), 7U);
}

TEST_F(VirtualMemory, QueriesSeeTheReservationAndTheMapping) {
  const CUdeviceptr base = mapped_granules(2);
  const CUdeviceptr second = base + granule();
  unsigned type = 0;
  unsigned ipc_capable = 0;
  OK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, second));
  OK(cuPointerGetAttribute(&ipc_capable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, second));
  EXPECT_EQ(type, CU_MEMORYTYPE_DEVICE);
  EXPECT_EQ(ipc_capable, 0U);
  CUdeviceptr start = 0;
  OK(cuPointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, second));
  observe("RANGE_START_ADDR is the reservation's", start == base);
  OK(cuMemGetAddressRange(&start, nullptr, second));
  observe("cuMemGetAddressRange gives the mapping", start == second);
  CUcontext owner = nullptr;
  observe("asking for the context", cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, second));
  observe("it has a context", owner != nullptr);
}

TEST_F(VirtualMemory, CallsForPlainAllocationsRefuseIt) {
  const CUdeviceptr address = mapped_granules(1);
  CUipcMemHandle handle{};
  const unsigned on = 1;
  EXPECT_NE(cuIpcGetMemHandle(&handle, address), CUDA_SUCCESS);
  observe("setting SYNC_MEMOPS", cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
}

TEST_F(VirtualMemory, AllocationsCanBeMarkedForRdma) {
  if (attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) == 0) GTEST_SKIP() << "no RDMA";
  CUmemAllocationProp properties = device_memory();
  properties.allocFlags.gpuDirectRDMACapable = 1;
  const CUdeviceptr address = reserve(granule());
  map_granule(address, create_granule(properties));
  unsigned capable = 0;
  OK(cuPointerGetAttribute(&capable, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, address));
  EXPECT_EQ(capable, 1U);
}

TEST_F(VirtualMemory, TooMuchIsOutOfMemory) {
  const CUmemAllocationProp properties = device_memory();
  CUmemGenericAllocationHandle handle = 0;
  const std::size_t size = (free_memory() / granule() + 4096) * granule();
  EXPECT_EQ(cuMemCreate(&handle, size, &properties, 0), CUDA_ERROR_OUT_OF_MEMORY);
}

TEST_F(VirtualMemory, UnmappingNeedNotWaitForOtherWork) {
  const CUdeviceptr address = reserve(granule());
  const CUmemGenericAllocationHandle handle = create_granule();
  OK(cuMemMap(address, granule(), 0, handle, 0));
  const gate held(stream, 1);
  EXPECT_EQ(cuMemUnmap(address, granule()), CUDA_SUCCESS);
  observe("cuMemUnmap waited for a stream", held.passed());
  OK(cuMemRelease(handle));
}

TEST_F(VirtualMemory, MappingDoesNotDisturbACapture) {
  CUdeviceptr address = 0;
  CUgraph graph = capture([&] {
    address = mapped_granules(1);
    OK(launch(store, address, 7));
  });
  run(instantiate(graph));
  EXPECT_EQ(read(address), 7U);
}

TEST_F(VirtualMemory, AGraphFollowsItsAddressToNewMemory) {
  const CUdeviceptr address = reserve(granule());
  const CUmemGenericAllocationHandle first = create_granule();
  OK(cuMemMap(address, granule(), 0, first, 0));
  set_access(address, granule());
  CUgraphExec exec = instantiate(capture([&] { OK(launch(append, address, 2)); }));
  OK(cuMemUnmap(address, granule()));
  map_granule(address);
  OK(cuMemRelease(first));
  write(address, 4);
  run(exec);
  EXPECT_EQ(read(address), 42U);
}

TEST_F(VirtualMemory, ItOutlivesTheContextThatMappedIt) {
  CUcontext created = nullptr;
  OK(cuCtxCreate(&created, nullptr, 0, 0));
  const CUdeviceptr address = mapped_granules(1);
  OK(cuMemsetD32(address, 7, 1));
  OK(cuCtxSynchronize());
  OK(cuCtxDestroy(created));
  EXPECT_EQ(read(address), 7U);
}

TEST_F(VirtualMemory, AKernelFaultsWithoutAccessRights) {
  IN_OWN_PROCESS();
  const CUdeviceptr address = reserve(granule());
  OK(cuMemMap(address, granule(), 0, create_granule(), 0));
  OK(launch(store, address, 1));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(VirtualMemory, AKernelFaultsOnWritingReadOnlyMemory) {
  IN_OWN_PROCESS();
  const CUdeviceptr address = mapped_granules(1);
  write(address, 7);
  set_access(address, granule(), CU_MEM_ACCESS_FLAGS_PROT_READ);
  EXPECT_EQ(read(address), 7U);
  OK(launch(store, address, 1));
  EXPECT_NE(cuStreamSynchronize(stream), CUDA_SUCCESS);
}

TEST_F(VirtualMemory, AnotherProcessImportsADescriptor) {
  constexpr CUmemAllocationHandleType type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  if (attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) == 0)
    GTEST_SKIP() << "no export";
  const CUdeviceptr address = reserve(granule());
  CUmemGenericAllocationHandle handle = 0;
  if (is_child()) {
    const int inherited = std::stoi(std::getenv("DESCRIPTOR"));
    OK(cuMemImportFromShareableHandle(&handle, reinterpret_cast<void*>(std::intptr_t{inherited}), type));
    close(inherited);
    map_granule(address, handle);
    OK(launch(append, address, 2));
    OK(cuStreamSynchronize(stream));
    return;
  }
  int descriptor = -1;
  handle = create_granule(device_memory(type));
  OK(cuMemExportToShareableHandle(&descriptor, handle, type, 0));
  map_granule(address, handle);
  write(address, 4);
  fcntl(descriptor, F_SETFD, 0);
  expect_child_passes({{"DESCRIPTOR", std::to_string(descriptor)}});
  close(descriptor);
  EXPECT_EQ(read(address), 42U);
}

TEST_F(VirtualMemory, AnotherThreadExportsItOnceItHasAContext) {
  constexpr CUmemAllocationHandleType type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  const CUmemGenericAllocationHandle handle = create_granule(device_memory(type));
  const auto can_export = [&] {
    int descriptor = -1;
    return cuMemExportToShareableHandle(&descriptor, handle, type, 0) == CUDA_SUCCESS &&
           close(descriptor) == 0;
  };
  on_other_thread([&] {
    EXPECT_TRUE(can_export());
    OK(cuCtxSetCurrent(nullptr));
    observe_quirk("export-needs-context", !can_export());
  });
  OK(cuMemRelease(handle));
}

TEST_F(VirtualMemory, ExportMustBeAskedForAtCreation) {
  const CUmemGenericAllocationHandle handle = create_granule();
  int descriptor = -1;
  EXPECT_NE(cuMemExportToShareableHandle(&descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
            CUDA_SUCCESS);
  OK(cuMemRelease(handle));
}

}  // namespace
}  // namespace medusa::testing
