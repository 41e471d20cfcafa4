// What only the stand-ins for the runtime API and NVML do, or only the emulator can show.

#include <dlfcn.h>
#include <gmock/gmock.h>
#include <medusa/emulator.h>

#include <thread>

#include "emulator/nvml/types.hpp"
#include "emulator/runtime/version_12.hpp"
#include "tests/emulator/runtime/fixture.hpp"

// Linking these would keep the program from loading on a GPU.
#pragma weak medusa_emulator_call_count

#define ONLY_ON_THE_EMULATOR() \
  if (!on_emulator()) GTEST_SKIP() << "this needs the emulator"

namespace medusa::testing {
namespace {

namespace nvml = emulator::nvml;
namespace version_12 = emulator::runtime::version_12;
using StandIn = runtime_test;

void* symbol_in(const char* library, const char* name) {
  void* loaded = dlopen(library, RTLD_NOW | RTLD_GLOBAL);
  void* found = loaded != nullptr ? dlsym(loaded, name) : nullptr;
  if (found == nullptr) throw std::runtime_error(dlerror());
  return found;
}

#define CUDA_12(name) reinterpret_cast<decltype(&version_12::name)>(symbol_in("libcudart.so.12", #name))

template <class... Arguments>
nvml::status ask_nvml(const char* name, Arguments... arguments) {
  return reinterpret_cast<nvml::status (*)(Arguments...)>(symbol_in("libnvidia-ml.so.1", name))(arguments...);
}

TEST(StandInProcess, AnImageLoadsOnceAtItsFirstUse) {
  ONLY_ON_THE_EMULATOR();
  IN_OWN_PROCESS();
  EXPECT_EQ(medusa_emulator_call_count("cuInit"), 0U);
  unsigned* word = nullptr;
  RUNTIME_OK(cudaMalloc(reinterpret_cast<void**>(&word), sizeof *word));
  EXPECT_EQ(medusa_emulator_call_count("cuLibraryLoadData"), 0U);
  launch_sum_table(word);
  launch_append(word, 1, nullptr);
  launch_append(word, 2, nullptr);
  EXPECT_EQ(medusa_emulator_call_count("cuLibraryLoadData"), 1U);
  EXPECT_EQ(medusa_emulator_call_count("cuLibraryGetKernel"), 2U);
  EXPECT_EQ(medusa_emulator_call_count("cuDevicePrimaryCtxRetain"), 1U);
}

TEST(StandInProcess, TheDeviceIsPerThread) {
  ONLY_ON_THE_EMULATOR();
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DEVICES", "2"});
  const auto device = [] {
    int current = -1;
    RUNTIME_OK(cudaGetDevice(&current));
    return current;
  };
  RUNTIME_OK(cudaSetDevice(1));
  EXPECT_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
  std::thread([&] { EXPECT_EQ(device(), 0); }).join();
  RUNTIME_OK(cudaDeviceReset());
  EXPECT_EQ(device(), 1);
  unsigned flags = 0;
  int active = 1;
  OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
  EXPECT_EQ(active, 0);
  RUNTIME_OK(cudaDeviceEnablePeerAccess(0, 0));
  EXPECT_EQ(cudaDeviceEnablePeerAccess(0, 0), cudaErrorPeerAccessAlreadyEnabled);
}

TEST(StandInProcess, AnOlderDriverIsInsufficient) {
  ONLY_ON_THE_EMULATOR();
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DRIVER_VERSION", "12080"});
  int count = 1;
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorInsufficientDriver);
  EXPECT_EQ(count, 0);
  version_12::device_properties properties{};
  EXPECT_EQ(CUDA_12(cudaGetDeviceProperties_v2)(&properties, 0), cudaSuccess);
}

TEST_F(StandIn, AFunctionThatIsNotEmulatedSaysSo) {
  ONLY_ON_THE_EMULATOR();
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(cudaFreeArray(nullptr), cudaErrorNotSupported);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), ::testing::HasSubstr("not emulated: cudaFreeArray"));
  EXPECT_EQ(cudaGetLastError(), cudaErrorNotSupported);
}

TEST_F(StandIn, BothVersionsShareADeviceAndKeepTheirOwnSignatures) {
  ONLY_ON_THE_EMULATOR();
  cudaGraph_t graph = capture_appends({1, 2, 3});
  std::size_t edges = 0;
  RUNTIME_OK(CUDA_12(cudaGraphGetEdges)(graph, nullptr, nullptr, &edges));
  EXPECT_EQ(edges, 2U);
  edges = 0;
  RUNTIME_OK(cudaGraphGetEdges(graph, nullptr, nullptr, nullptr, &edges));
  EXPECT_EQ(edges, 2U);
  EXPECT_NE(dlvsym(RTLD_DEFAULT, "cudaMalloc", "libcudart.so.12"),
            dlvsym(RTLD_DEFAULT, "cudaMalloc", "libcudart.so.13"));

  version_12::device_properties old{};
  cudaDeviceProp present{};
  RUNTIME_OK(CUDA_12(cudaGetDeviceProperties_v2)(&old, 0));
  RUNTIME_OK(cudaGetDeviceProperties(&present, 0));
  EXPECT_STREQ(old.name, present.name);
  EXPECT_EQ(old.sharedMemPerBlockOptin, 227U << 10);
  EXPECT_EQ(present.sharedMemPerBlockOptin, 227U << 10);
  EXPECT_EQ(present.maxThreadsDim[2], 64);
  EXPECT_EQ(cudaGetDeviceProperties(&present, 1), cudaErrorInvalidDevice);
}

TEST(Nvml, DescribesHiddenDevicesTooAndDoesNotStartTheDriver) {
  ONLY_ON_THE_EMULATOR();
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DEVICES", "3"}, {"CUDA_VISIBLE_DEVICES", "2"},
                 {"MEDUSA_EMULATOR_MEMORY", "1G"});
  unsigned count = 0;
  EXPECT_EQ(ask_nvml("nvmlDeviceGetCount_v2", &count), nvml::status::uninitialized);
  ASSERT_EQ(ask_nvml("nvmlInit_v2"), nvml::status::success);
  ASSERT_EQ(ask_nvml("nvmlDeviceGetCount_v2", &count), nvml::status::success);
  EXPECT_EQ(count, 3U);
  nvml::device_handle device = nullptr;
  EXPECT_EQ(ask_nvml("nvmlDeviceGetHandleByIndex_v2", 3U, &device), nvml::status::invalid_argument);
  ASSERT_EQ(ask_nvml("nvmlDeviceGetHandleByIndex_v2", 2U, &device), nvml::status::success);
  char text[32] = {};
  EXPECT_EQ(ask_nvml("nvmlDeviceGetName", device, &text[0], 4U), nvml::status::insufficient_size);
  EXPECT_EQ(medusa_emulator_call_count("*"), 0U);

  nvml::device_handle by_bus = nullptr;
  RUNTIME_OK(cudaDeviceGetPCIBusId(text, sizeof text, 0));
  ASSERT_EQ(ask_nvml("nvmlDeviceGetHandleByPciBusId_v2", &text[0], &by_bus), nvml::status::success);
  EXPECT_EQ(by_bus, device);
  void* held = nullptr;
  std::size_t free = 0, total = 0;
  RUNTIME_OK(cudaMalloc(&held, 8 * mebibyte));
  RUNTIME_OK(cudaMemGetInfo(&free, &total));
  nvml::memory_info memory{};
  ASSERT_EQ(ask_nvml("nvmlDeviceGetMemoryInfo", device, &memory), nvml::status::success);
  EXPECT_EQ(memory.total, 1024 * mebibyte);
  EXPECT_EQ(memory.free, free);
  EXPECT_GE(memory.used, 8 * mebibyte);
}

void expect_nvlink(nvml::peer_status expected) {
  nvml::device_handle first = nullptr, second = nullptr;
  ASSERT_EQ(ask_nvml("nvmlInit_v2"), nvml::status::success);
  ASSERT_EQ(ask_nvml("nvmlDeviceGetHandleByIndex_v2", 0U, &first), nvml::status::success);
  ASSERT_EQ(ask_nvml("nvmlDeviceGetHandleByIndex_v2", 1U, &second), nvml::status::success);
  auto found = expected == nvml::peer_status::ok ? nvml::peer_status::not_supported : nvml::peer_status::ok;
  ASSERT_EQ(ask_nvml("nvmlDeviceGetP2PStatus", first, second, nvml::peer_capability::nvlink, &found),
            nvml::status::success);
  EXPECT_EQ(found, expected);
}

TEST(Nvml, ReportsNoNvlinkByDefault) {
  ONLY_ON_THE_EMULATOR();
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DEVICES", "2"});
  expect_nvlink(nvml::peer_status::not_supported);
}

TEST(Nvml, ReportsNvlinkWhenItIsSet) {
  ONLY_ON_THE_EMULATOR();
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DEVICES", "2"}, {"MEDUSA_EMULATOR_NVLINK", "1"});
  expect_nvlink(nvml::peer_status::ok);
}

}  // namespace
}  // namespace medusa::testing
