// Copies between two GPUs, where mapped memory has other rules than cuMemAlloc's.

#include "tests/contract/fixture.hpp"
#include "tests/support/copies.hpp"

namespace medusa::testing {
namespace {

class TwoGpus : public driver_test {
 protected:
  void SetUp() override {
    driver_test::SetUp();
    if (device_count() < 2) GTEST_SKIP() << "needs two devices";
    OK(cuDevicePrimaryCtxRetain(&second, 1));
    at_end([] { cuDevicePrimaryCtxRelease(1); });
  }

  // Memory that only its own GPU has access to.
  CUdeviceptr mapped_on(CUdevice device, std::size_t size = granule()) {
    CUmemAllocationProp properties = device_memory();
    properties.location.id = device;
    const CUdeviceptr address = reserve(size);
    CUmemGenericAllocationHandle handle = 0;
    OK(cuMemCreate(&handle, size, &properties, 0));
    OK(cuMemMap(address, size, 0, handle, 0));
    at_end([=] { cuMemUnmap(address, size); });
    OK(cuMemRelease(handle));
    set_access(address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, device);
    return address;
  }

  // Fills 8 bytes of the second GPU's memory with sevens, and allocates them if the address is 0.
  CUdeviceptr sevens(CUdeviceptr address) {
    OK(cuCtxSetCurrent(second));
    if (address == 0) address = allocate(8);
    OK(cuMemsetD32(address, 7, 2));
    OK(cuCtxSynchronize());
    OK(cuCtxSetCurrent(context));
    return address;
  }

  void expect_copied(const copy_function& copy, CUdeviceptr to, CUdeviceptr from) {
    write(to + 4, 0);
    OK(copy(to, from, 8, stream));
    EXPECT_EQ(read(to + 4), 7U);
  }

  CUcontext second = nullptr;
};

TEST_F(TwoGpus, EveryCopyOfPlainMemoryWorksWithoutPeerAccess) {
  for (const auto& [name, copy] : ways_to_copy()) {
    SCOPED_TRACE(name);
    expect_copied(copy, word, sevens(0));
  }
}

TEST_F(TwoGpus, APeerCopyOfMappedMemoryNeedsNoAccess) {
  const auto as_peers = [&](CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream in) {
    return cuMemcpyPeerAsync(to, context, from, second, size, in);
  };
  expect_copied(as_peers, mapped_on(0), sevens(mapped_on(1)));
}

TEST_F(TwoGpus, EveryCopyOfMappedMemoryWorksWithAccess) {
  int possible = 0;
  OK(cuDeviceCanAccessPeer(&possible, 0, 1));
  if (possible == 0) GTEST_SKIP() << "needs peer access";
  const CUdeviceptr near = mapped_on(0);
  const CUdeviceptr far = sevens(mapped_on(1));
  set_access(near, granule(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 1);
  set_access(far, granule(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 0);
  for (const auto& [name, copy] : ways_to_copy()) {
    SCOPED_TRACE(name);
    expect_copied(copy, near, far);
  }
}

// A copy that a driver wrongly accepts could fault, so this has a process of its own.
TEST_F(TwoGpus, OtherCopiesOfMappedMemoryMayNeedAccess) {
  IN_OWN_PROCESS();
  const CUdeviceptr near = mapped_on(0);
  const CUdeviceptr far = sevens(mapped_on(1));
  const bool is_refused = cuMemcpyAsync(near, far, 8, stream) != CUDA_SUCCESS;
  observe_quirk("copies-need-access", is_refused);
  for (const auto& [name, copy] : ways_to_copy()) {
    write(near + 4, 0);
    const CUresult status = copy(near, far, 8, stream);
    observe(name + " copy", status);
    EXPECT_EQ(read(near + 4), status == CUDA_SUCCESS ? 7U : 0U) << name;
  }
}

}  // namespace
}  // namespace medusa::testing
