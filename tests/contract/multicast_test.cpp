// Multicast objects over two GPUs. No test loads from a multicast address with an ordinary instruction or
// a copy: that is undefined, and Medusa never does it.

#include <array>

#include "tests/contract/fixture.hpp"

extern "C" const unsigned char multicast_fatbin[];

namespace medusa::testing {
namespace {

class Multicast : public driver_test {
 protected:
  void SetUp() override {
    driver_test::SetUp();
    if (device_count() < 2) GTEST_SKIP() << "needs two devices";
    const bool has_multicast = attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED) != 0;
    observe_quirk("multicast", has_multicast);
    if (!has_multicast) {
      observe_quirk("plain-multicast-stores", false);
      GTEST_SKIP() << "no multicast";
    }
    CUcontext second = nullptr;
    OK(cuDevicePrimaryCtxRetain(&second, 1));
    at_end([] { cuDevicePrimaryCtxRelease(1); });

    CUmulticastObjectProp properties{.numDevices = 2, .size = granule()};
    OK(cuMulticastGetGranularity(&size, &properties, CU_MULTICAST_GRANULARITY_MINIMUM));
    properties.size = size;
    OK(cuMulticastCreate(&object, &properties));
    at_end([this] { cuMemRelease(object); });
    for (const CUdevice device : {0, 1}) OK(cuMulticastAddDevice(object, device));
    // Medusa serves all of a program's reservations from one of its own.
    next_ = (reserve(4 * size) + size - 1) / size * size;
  }

  // The first GPU has access to the result.
  CUdeviceptr map(CUmemGenericAllocationHandle handle) {
    const CUdeviceptr address = std::exchange(next_, next_ + size);
    OK(cuMemMap(address, size, 0, handle, 0));
    at_end([=, this] { cuMemUnmap(address, size); });
    set_access(address, size);
    return address;
  }

  CUdeviceptr map_memory_of(CUdevice device) {
    CUmemAllocationProp properties = device_memory();
    properties.location.id = device;
    CUmemGenericAllocationHandle handle = 0;
    OK(cuMemCreate(&handle, size, &properties, 0));
    const CUdeviceptr address = map(handle);
    OK(cuMemRelease(handle));
    set_access(address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, device);
    return address;
  }

  // Binds memory on both GPUs, whose first words are 1 and 2, and returns the multicast address.
  CUdeviceptr bind_both() {
    for (const CUdevice device : {0, 1}) {
      copies[device] = map_memory_of(device);
      OK(cuMulticastBindAddr(object, 0, copies[device], size, 0));
      at_end([=, this] { cuMulticastUnbind(object, device, 0, size); });
      write(copies[device], device + 1);
    }
    return map(object);
  }

  CUfunction kernel(const char* name) {
    CUkernel found = nullptr;
    CUfunction result = nullptr;
    OK(cuLibraryGetKernel(&found, load_library(multicast_fatbin), name));
    OK(cuKernelGetFunction(&result, found));
    return result;
  }

  std::array<unsigned, 2> both_words() { return {read(copies[0]), read(copies[1])}; }

  std::size_t size = 0;
  CUmemGenericAllocationHandle object = 0;
  std::array<CUdeviceptr, 2> copies{};

 private:
  CUdeviceptr next_ = 0;
};

TEST_F(Multicast, BindsMappedMemoryAndRefusesPlainMemory) {
  const CUdeviceptr aligned = (allocate(2 * size) + size - 1) / size * size;
  EXPECT_EQ(cuMulticastBindAddr(object, 0, aligned, size, 0), CUDA_ERROR_INVALID_VALUE);
  OK(cuMulticastBindAddr(object, 0, map_memory_of(0), size, 0));
  OK(cuMulticastUnbind(object, 0, 0, size));
}

TEST_F(Multicast, WorksInsideAReservationThatAlsoHoldsOrdinaryMappings) {
  OK(launch(kernel("store_to_all"), bind_both(), 7, stream));
  EXPECT_EQ(both_words(), (std::array{7U, 7U}));
}

TEST_F(Multicast, AKernelNodeThatIsAddedByHandCanUseIt) {
  word_arguments arguments{bind_both(), 10};
  const CUDA_KERNEL_NODE_PARAMS parameters = node_parameters(kernel("sum_over_all"), arguments);
  CUgraph graph = make_graph();
  CUgraphNode node = nullptr;
  OK(cuGraphAddKernelNode(&node, graph, nullptr, 0, &parameters));
  run(instantiate(graph));
  EXPECT_EQ(both_words(), (std::array{13U, 13U}));
}

// Capture asks the driver about every word that may be a pointer.
TEST_F(Multicast, AQuestionAboutItsAddressLeavesTheContextUsable) {
  const CUdeviceptr to_all = bind_both();
  CUpointer_attribute asked = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  unsigned type = 0;
  void* answer = &type;
  note("cuPointerGetAttributes", cuPointerGetAttributes(1, &asked, &answer, to_all));
  note("memory type", type);
  OK(launch(kernel("store_to_all"), to_all, 7, stream));
  EXPECT_EQ(both_words(), (std::array{7U, 7U}));
}

// FlashInfer's all-reduce relies on this, which the PTX manual leaves undefined.
TEST_F(Multicast, AnOrdinaryStoreReachesEveryCopyOrFaults) {
  IN_OWN_PROCESS();
  OK(launch(kernel("store_plainly"), bind_both(), 7, stream));
  const bool works = cuStreamSynchronize(stream) == CUDA_SUCCESS;
  observe_quirk("plain-multicast-stores", works);
  if (works) {
    EXPECT_EQ(both_words(), (std::array{7U, 7U}));
  }
}

}  // namespace
}  // namespace medusa::testing
