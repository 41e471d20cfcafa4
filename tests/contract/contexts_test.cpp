// Entry points, devices and contexts.

#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

void* exported(const char* symbol) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), symbol); }

void* looked_up(const char* name, int version, cuuint64_t flags = CU_GET_PROC_ADDRESS_LEGACY_STREAM) {
  void* address = nullptr;
  OK(cuGetProcAddress(name, &address, version, flags, nullptr));
  return address;
}

TEST(EntryPoints, LookupReturnsTheExportedSymbolForEachVersion) {
  const std::tuple<const char*, int, const char*> cases[] = {
      {"cuMemAlloc", 3020, "cuMemAlloc_v2"},
      {"cuMemAlloc", 12000, "cuMemAlloc_v2"},
      {"cuGraphGetEdges", 10000, "cuGraphGetEdges"},
      {"cuGraphGetEdges", 12020, "cuGraphGetEdges"},
      {"cuGraphGetEdges", 12030, "cuGraphGetEdges_v2"},
      {"cuGetProcAddress", 11030, "cuGetProcAddress"},
      {"cuGetProcAddress", 12000, "cuGetProcAddress_v2"},
      {"cuCtxCreate", 11040, "cuCtxCreate_v3"},
  };
  for (const auto& [name, version, symbol] : cases) {
    ASSERT_NE(exported(symbol), nullptr) << symbol;
    EXPECT_EQ(looked_up(name, version), exported(symbol)) << name << " at " << version;
  }
}

TEST(EntryPoints, PerThreadFlagChoosesAVariantWhereThereIsOne) {
  constexpr cuuint64_t flag = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  EXPECT_EQ(looked_up("cuMemcpyHtoD", 12000, flag), exported("cuMemcpyHtoD_v2_ptds"));
  EXPECT_EQ(looked_up("cuLaunchKernel", 12000, flag), exported("cuLaunchKernel_ptsz"));
  EXPECT_EQ(looked_up("cuMemAlloc", 12000, flag), exported("cuMemAlloc_v2"));
}

TEST(EntryPoints, VariantsWithOneSignatureHaveTheirOwnAddresses) {
  const char* symbols[] = {"cuCtxDestroy",
                           "cuCtxDestroy_v2",
                           "cuIpcOpenMemHandle",
                           "cuIpcOpenMemHandle_v2",
                           "cuMemAllocAsync",
                           "cuMemAllocAsync_ptsz",
                           "cuModuleLoadData",
                           "cuModuleLoadFatBinary",
                           "cuDevicePrimaryCtxReset",
                           "cuDevicePrimaryCtxReset_v2"};
  std::set<void*> addresses{nullptr};
  for (const char* symbol : symbols) EXPECT_TRUE(addresses.insert(exported(symbol)).second) << symbol;
}

TEST(EntryPoints, AnAbsentNameIsASuccessfulLookupOfNull) {
  for (const char* name : {"", "cuNoSuchFunction", "cuMemAlloc_v2"}) {
    void* address = &address;
    CUdriverProcAddressQueryResult found{};
    OK(cuGetProcAddress(name, &address, 12000, 0, &found));
    EXPECT_EQ(address, nullptr) << name;
    EXPECT_EQ(found, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND) << name;
  }
}

TEST(EntryPoints, TheFirstLookupFunctionReportsAnAbsentNameAsAnError) {
  void* address = nullptr;
  EXPECT_EQ(reinterpret_cast<PFN_cuGetProcAddress_v11030>(exported("cuGetProcAddress"))("cuNoSuchFunction",
                                                                                        &address, 11030, 0),
            CUDA_ERROR_NOT_FOUND);
}

TEST(EntryPoints, VersionsOutsideTheKnownOnesFindNothing) {
  void* address = nullptr;
  CUdriverProcAddressQueryResult found{};
  OK(cuGetProcAddress("cuGraphCreate", &address, 9000, 0, &found));
  EXPECT_EQ(found, CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
  EXPECT_EQ(cuGetProcAddress("cuGraphCreate", &address, 999'000, 0, &found), CUDA_ERROR_INVALID_VALUE);
}

TEST(EntryPoints, OnlyLookupsAndNamesWorkBeforeInit) {
  IN_OWN_PROCESS();
  int version = 0;
  OK(cuDriverGetVersion(&version));
  observe("driver's CUDA version", version);
  EXPECT_GE(version, 12000);
  EXPECT_NE(looked_up("cuInit", 12000), nullptr);
  EXPECT_EQ(::testing::PrintToString(CUDA_ERROR_OUT_OF_MEMORY), "CUDA_ERROR_OUT_OF_MEMORY");
  int count = 0;
  EXPECT_EQ(cuDeviceGetCount(&count), CUDA_ERROR_NOT_INITIALIZED);
}

TEST(Devices, HidingAllDevicesFailsInit) {
  IN_OWN_PROCESS({"CUDA_VISIBLE_DEVICES", ""});
  EXPECT_EQ(cuInit(0), CUDA_ERROR_NO_DEVICE);
}

TEST(Devices, AForkedChildCannotUseTheDriver) {
  IN_OWN_PROCESS();
  OK(cuInit(0));
  const pid_t child = fork();
  if (child == 0) {
    CUcontext context = nullptr;
    _exit(cuDevicePrimaryCtxRetain(&context, 0) == CUDA_ERROR_NOT_INITIALIZED ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

using Contexts = driver_test;

CUcontext current() {
  CUcontext handle = nullptr;
  OK(cuCtxGetCurrent(&handle));
  return handle;
}

unsigned long long id_of(CUcontext handle) {
  unsigned long long id = 0;
  OK(cuCtxGetId(handle, &id));
  return id;
}

TEST_F(Contexts, TheDeviceDescribesItself) {
  char name[256] = {};
  OK(cuDeviceGetName(name, sizeof name, 0));
  observe("device", name);
  observe("compute capability", attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
                                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  EXPECT_STRNE(name, "");
  EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING), 1);
  CUdevice beyond = 0;
  EXPECT_EQ(cuDeviceGet(&beyond, device_count()), CUDA_ERROR_INVALID_DEVICE);
}

TEST_F(Contexts, ANewThreadHasNone) {
  pthread_t thread;
  const auto body = [](void*) -> void* {
    CUdeviceptr address = 0;
    CUdevice device = 0;
    EXPECT_EQ(current(), nullptr);
    EXPECT_EQ(cuMemAlloc(&address, 4), CUDA_ERROR_INVALID_CONTEXT);
    EXPECT_EQ(cuCtxGetDevice(&device), CUDA_ERROR_INVALID_CONTEXT);
    return nullptr;
  };
  ASSERT_EQ(pthread_create(&thread, nullptr, body, nullptr), 0);
  pthread_join(thread, nullptr);
}

TEST_F(Contexts, CreateAndPushGoOnTheThreadsStack) {
  CUcontext created = nullptr;
  OK(cuCtxCreate(&created, nullptr, 0, 0));
  EXPECT_EQ(current(), created);
  EXPECT_NE(id_of(created), id_of(context));
  OK(cuCtxPushCurrent(context));
  CUcontext popped = nullptr;
  OK(cuCtxPopCurrent(&popped));
  EXPECT_EQ(popped, context);
  EXPECT_EQ(current(), created);
  OK(cuCtxDestroy(created));
  EXPECT_EQ(current(), context);
}

TEST_F(Contexts, DestructionFreesAllocations) {
  CUcontext created = nullptr;
  CUdeviceptr address = 0;
  OK(cuCtxCreate(&created, nullptr, 0, 0));
  OK(cuMemAlloc(&address, 4 * mebibyte));
  OK(cuCtxDestroy(created));
  unsigned type = 0;
  EXPECT_EQ(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address),
            CUDA_ERROR_INVALID_VALUE);
}

bool primary_is_active() {
  unsigned flags = 0;
  int active = 0;
  OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
  return active != 0;
}

TEST(PrimaryContext, EndsWithItsLastReference) {
  IN_OWN_PROCESS();
  OK(cuInit(0));
  EXPECT_FALSE(primary_is_active());
  CUcontext first = nullptr;
  CUcontext second = nullptr;
  OK(cuDevicePrimaryCtxRetain(&first, 0));
  OK(cuDevicePrimaryCtxRetain(&second, 0));
  EXPECT_EQ(first, second);
  EXPECT_EQ(current(), nullptr);
  OK(cuDevicePrimaryCtxRelease(0));
  EXPECT_TRUE(primary_is_active());
  OK(cuDevicePrimaryCtxRelease(0));
  EXPECT_FALSE(primary_is_active());
}

TEST(PrimaryContext, AResetGivesANewId) {
  IN_OWN_PROCESS();
  OK(cuInit(0));
  CUcontext before = nullptr;
  CUcontext after = nullptr;
  OK(cuDevicePrimaryCtxRetain(&before, 0));
  OK(cuCtxSetCurrent(before));
  const unsigned long long first_id = id_of(before);
  OK(cuDevicePrimaryCtxReset(0));
  EXPECT_FALSE(primary_is_active());
  CUdeviceptr address = 0;
  observe("cuMemAlloc after a reset", cuMemAlloc(&address, 4));
  OK(cuDevicePrimaryCtxRetain(&after, 0));
  observe("the handle stays the same", before == after);
  EXPECT_NE(id_of(after), first_id);
}

TEST_F(Contexts, AFaultIsSticky) {
  IN_OWN_PROCESS();
  OK(launch(store, 0x1000, 1));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemAlloc(&address, 4), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Contexts, AMisalignedAccessFaults) {
  IN_OWN_PROCESS();
  OK(launch(store, word + 1, 1));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_MISALIGNED_ADDRESS);
}

TEST_F(Contexts, PeerAccessOpensAnotherDevicesMemory) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DEVICES", "2"});
  int possible = 0;
  if (device_count() > 1) OK(cuDeviceCanAccessPeer(&possible, 0, 1));
  if (possible == 0) GTEST_SKIP() << "needs two devices with peer access";
  CUcontext peer = nullptr;
  CUdeviceptr remote = 0;
  OK(cuCtxCreate(&peer, nullptr, 0, 1));
  at_end([=] { cuCtxDestroy(peer); });
  OK(cuMemAlloc(&remote, 4));
  OK(cuCtxPopCurrent(nullptr));
  OK(cuCtxEnablePeerAccess(peer, 0));
  EXPECT_EQ(cuCtxEnablePeerAccess(peer, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  OK(launch(store, remote, 7));
  OK(cuMemcpyPeerAsync(word, context, remote, peer, 4, stream));
  EXPECT_EQ(read(word), 7U);
  OK(cuCtxDisablePeerAccess(peer));
  EXPECT_EQ(cuCtxDisablePeerAccess(peer), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
}

}  // namespace
}  // namespace medusa::testing
