// Calls that Medusa does not make itself, and that other people's programs rely on.

#include <dlfcn.h>

#include <thread>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

using Clients = driver_test;

// cuda.h gives these names to newer versions, or marks them as deprecated.
template <typename... Arguments>
CUresult call_exported(const char* symbol, Arguments... arguments) {
  void* const address = dlsym(RTLD_DEFAULT, symbol);
  if (address == nullptr) throw std::runtime_error(std::string("the driver does not export ") + symbol);
  return reinterpret_cast<CUresult (*)(Arguments...)>(address)(arguments...);
}

TEST_F(Clients, TheOldQueryOfTheComputeCapabilityAgreesWithTheAttributes) {
  int major = 0;
  int minor = -1;
  OK(call_exported("cuDeviceComputeCapability", &major, &minor, 0));
  EXPECT_EQ(major, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
  EXPECT_EQ(minor, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  EXPECT_EQ(call_exported("cuDeviceComputeCapability", &major, &minor, device_count()),
            CUDA_ERROR_INVALID_DEVICE);
}

// Medusa does not hook these, so memory from them must never turn up in an ordinary context.
TEST_F(Clients, TheCallsWith32BitAddressesFailInAnOrdinaryContext) {
  unsigned address = 0;
  unsigned pitch = 0;
  const CUresult status = call_exported("cuMemAlloc", &address, 64U);
  observe("the first cuMemAlloc in a primary context", status);
  EXPECT_NE(status, CUDA_SUCCESS);
  EXPECT_NE(call_exported("cuMemAllocPitch", &address, &pitch, 64U, 2U, 4U), CUDA_SUCCESS);
  EXPECT_NE(call_exported("cuMemFree", static_cast<unsigned>(word)), CUDA_SUCCESS);
}

TEST_F(Clients, TheVersionOfAContextTellsWhetherItHas32BitAddresses) {
  IN_OWN_PROCESS();
  unsigned version = 0;
  OK(cuCtxGetApiVersion(context, &version));
  EXPECT_GE(version, 3020U);
  CUcontext old = nullptr;
  const CUresult status = call_exported("cuCtxCreate", &old, 0U, 0);
  observe("the first cuCtxCreate", status);
  if (status != CUDA_SUCCESS) return;
  OK(cuCtxGetApiVersion(old, &version));
  EXPECT_LT(version, 3020U);
  OK(cuCtxDestroy(old));
}

// Numba's cuda.close() does this.
TEST_F(Clients, AFreeNeedsNoCurrentContextAndWaitsForTheOwner) {
  CUdeviceptr buffer = 0;
  void* pinned = nullptr;
  OK(cuMemAlloc(&buffer, 4 * mebibyte));
  OK(cuMemAllocHost(&pinned, 64));
  const gate held(stream, 0.1);
  OK(launch(store, buffer, 1));
  std::thread([&] {
    EXPECT_EQ(cuMemFree(buffer), CUDA_SUCCESS);
    EXPECT_EQ(cuMemFreeHost(pinned), CUDA_SUCCESS);
  }).join();
  OK(cuStreamSynchronize(stream));
  EXPECT_EQ(cuMemFree(buffer), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Clients, ACopyOrFillNodeWithNoContextRunsInTheCurrentOne) {
  const CUdeviceptr source = allocate(sizeof(unsigned));
  CUgraphNodeParams fill{.type = CU_GRAPH_NODE_TYPE_MEMSET};
  fill.memset = {.dst = source, .value = 7, .elementSize = 4, .width = 1, .height = 1};
  CUgraphNodeParams copy{.type = CU_GRAPH_NODE_TYPE_MEMCPY};
  copy.memcpy.copyParams = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                            .srcDevice = source,
                            .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                            .dstDevice = word,
                            .WidthInBytes = sizeof(unsigned),
                            .Height = 1,
                            .Depth = 1};
  CUgraph graph = make_graph();
  CUgraphNode first = nullptr;
  CUgraphNode second = nullptr;
  OK(cuGraphAddNode(&first, graph, nullptr, nullptr, 0, &fill));
  OK(cuGraphAddNode(&second, graph, &first, nullptr, 1, &copy));
  CUgraphExec exec = instantiate(graph);
  EXPECT_EQ(run(exec), 7U);

  fill.memset.value = 8;
  OK(cuGraphExecNodeSetParams(exec, first, &fill));
  EXPECT_EQ(run(exec), 8U);
  fill.memset.value = 9;
  fill.memset.ctx = context;
  OK(cuGraphExecNodeSetParams(exec, first, &fill));
  EXPECT_EQ(run(exec), 9U);
}

TEST_F(Clients, AKernelNodeRunsInItsFunctionsContextWhicheverIsCurrent) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DEVICES", "2"});
  CUcontext other = nullptr;
  OK(cuCtxCreate(&other, nullptr, 0, device_count() - 1));
  CUgraph graph = make_graph();
  CUgraphNode node = add_append(graph, 4);
  OK(cuCtxPopCurrent(nullptr));
  CUgraphExec exec = instantiate(graph);
  EXPECT_EQ(run(exec), 4U);

  OK(cuCtxPushCurrent(other));
  word_arguments arguments(word, 2);
  const CUDA_KERNEL_NODE_PARAMS changed = node_parameters(append, arguments);
  OK(cuGraphExecKernelNodeSetParams(exec, node, &changed));
  OK(cuCtxDestroy(other));
  EXPECT_EQ(run(exec), 2U);
}

}  // namespace
}  // namespace medusa::testing
