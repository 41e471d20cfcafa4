// The MEDUSA_EMULATOR_* variables, and medusa/emulator.h.

#include <gmock/gmock.h>
#include <medusa/emulator.h>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

using ::testing::HasSubstr;
using Controls = driver_test;

std::string device_name() {
  char name[64] = {};
  OK(cuDeviceGetName(name, sizeof name, 0));
  return name;
}

TEST_F(Controls, TheDefaultDeviceSaysThatItIsEmulated) { EXPECT_THAT(device_name(), HasSubstr("emulated")); }

TEST_F(Controls, VariablesDescribeTheMachine) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DEVICES", "3"}, {"MEDUSA_EMULATOR_NAME", "Other GPU"},
                 {"MEDUSA_EMULATOR_MEMORY", "64M"}, {"MEDUSA_EMULATOR_COMPUTE_CAPABILITY", "8.6"},
                 {"MEDUSA_EMULATOR_DRIVER_VERSION", "13020"});
  int version = 0;
  std::size_t total = 0;
  OK(cuDriverGetVersion(&version));
  OK(cuDeviceTotalMem(&total, 2));
  EXPECT_EQ(version, 13020);
  EXPECT_EQ(total, 64 * mebibyte);
  EXPECT_EQ(device_count(), 3);
  EXPECT_EQ(device_name(), "Other GPU");
  EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR), 8);
  EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR), 6);
  EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH), 0);
}

TEST_F(Controls, MemoryRunsOutAndComesBack) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_MEMORY", "64M"});
  CUdeviceptr address = 0;
  CUdeviceptr refused = 0;
  OK(cuMemAlloc(&address, 40 * mebibyte));
  EXPECT_EQ(cuMemAlloc(&refused, 40 * mebibyte), CUDA_ERROR_OUT_OF_MEMORY);
  OK(cuMemFree(address));
  allocate(40 * mebibyte);
}

TEST_F(Controls, AHugeDeviceCostsOnlyWhatIsTouched) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_MEMORY", "80G"});
  const std::size_t bytes = std::size_t{70} << 30;
  const CUdeviceptr last = allocate(bytes) + bytes - 4;
  OK(launch(store, last, 7));
  EXPECT_EQ(read(last), 7U);
}

TEST_F(Controls, VisibleDevicesAreRenumbered) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DEVICES", "4"}, {"CUDA_VISIBLE_DEVICES", "3,1"});
  EXPECT_EQ(device_count(), 2);
  int second_bus = 0;
  OK(cuDeviceGetAttribute(&second_bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, 1));
  EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID), second_bus + 2);
}

TEST_F(Controls, VirtualMemoryCanBeTakenAway) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_NO_VMM", "1"});
  CUdeviceptr address = 0;
  EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED), 0);
  EXPECT_EQ(cuMemAddressReserve(&address, 2 * mebibyte, 0, 0, 0), CUDA_ERROR_NOT_SUPPORTED);
}

TEST(Variables, AMachineCanHaveNoDevice) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DEVICES", "0"});
  EXPECT_EQ(cuInit(0), CUDA_ERROR_NO_DEVICE);
}

TEST(Variables, ABadValueFailsInitAndIsNamed) {
  if (is_child()) {
    EXPECT_EQ(cuInit(0), CUDA_ERROR_INVALID_VALUE);
    return;
  }
  const std::pair<std::string, std::string> cases[] = {{"DEVICES", "17"},
                                                       {"DEVICES", "-1"},
                                                       {"MEMORY", "2 GB"},
                                                       {"MEMORY", "G"},
                                                       {"COMPUTE_CAPABILITY", "90"},
                                                       {"DRIVER_VERSION", "580.159"},
                                                       {"NO_VMM", "yes"},
                                                       {"UNTIDY", "2"},
                                                       {"MISBEHAVE", "badly"},
                                                       {"FAIL_CALL", "first"},
                                                       {"CALL_LOG", "/dev/null/log"}};
  for (const auto& [name, value] : cases) {
    const outcome result = run_child({{"MEDUSA_EMULATOR_" + name, value}});
    EXPECT_EQ(result.status, 0) << result;
    EXPECT_THAT(result.err, ::testing::AllOf(HasSubstr("MEDUSA_EMULATOR_" + name), HasSubstr(value)));
  }
}

TEST(Variables, TheNthCallFailsOnce) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_FAIL_CALL", "2"});
  int count = 0;
  OK(cuInit(0));
  EXPECT_EQ(cuDeviceGetCount(&count), CUDA_ERROR_UNKNOWN);
  EXPECT_EQ(count, 0);
  OK(cuDeviceGetCount(&count));
}

TEST(Variables, TheLogHasALineForEachCall) {
  if (is_child()) {
    int count = 0;
    OK(cuInit(0));
    OK(cuDeviceGetCount(&count));
    return;
  }
  const temporary_folder folder;
  expect_child_passes({{"MEDUSA_EMULATOR_CALL_LOG", folder / "log"}});
  EXPECT_THAT(read_file(folder / "log"), ::testing::MatchesRegex("[0-9]+ cuInit\n[0-9]+ cuDeviceGetCount\n"));
}

TEST_F(Controls, DebugExplainsAnError) {
  if (is_child()) {
    EXPECT_EQ(cuMemFree(word + 8), CUDA_ERROR_INVALID_VALUE);
    return;
  }
  EXPECT_THAT(run_child({{"MEDUSA_EMULATOR_DEBUG", "1"}}).err,
              HasSubstr("cuMemFree returns CUDA_ERROR_INVALID_VALUE: no allocation starts"));
  EXPECT_EQ(run_child().err, "");
}

TEST_F(Controls, CallsAreCountedByName) {
  const auto launches = medusa_emulator_call_count("cuLaunchKernel");
  const auto allocations = medusa_emulator_call_count("cuMemAlloc");
  const auto all = medusa_emulator_call_count("*");
  OK(launch(store, word, 1));
  OK(launch(store, word, 2));
  allocate(4);
  EXPECT_EQ(medusa_emulator_call_count("cuLaunchKernel"), launches + 2);
  EXPECT_EQ(medusa_emulator_call_count("cuMemAlloc"), allocations + 1);
  EXPECT_EQ(medusa_emulator_call_count("*"), all + 3);
}

TEST_F(Controls, AMisspeltNameNeverCountsAsZero) {
  EXPECT_EQ(medusa_emulator_call_count("cuLaunchKernal"), UINT64_MAX);
  EXPECT_EQ(medusa_emulator_live_count("graph"), UINT64_MAX);
}

TEST_F(Controls, AnInjectedFailureDoesNothingAndIsReported) {
  medusa_emulator_fail_call(2, CUDA_ERROR_OUT_OF_MEMORY);
  OK(launch(append, word, 1));
  EXPECT_EQ(launch(append, word, 2), CUDA_ERROR_OUT_OF_MEMORY);
  OK(launch(append, word, 3));
  EXPECT_EQ(medusa_emulator_fail_call(1, CUDA_ERROR_UNKNOWN), 1);
  EXPECT_EQ(medusa_emulator_fail_call(0, 0), 0);
  EXPECT_EQ(read(word), 13U);
}

TEST_F(Controls, LiveCountsFollowEachKindOfObject) {
  const auto expect_one_more = [](const char* kind, const std::function<void()>& create) {
    const auto before = medusa_emulator_live_count(kind);
    create();
    EXPECT_EQ(medusa_emulator_live_count(kind), before + 1) << kind;
  };
  CUdeviceptr range = 0;
  CUmemGenericAllocationHandle handle = 0;
  expect_one_more("allocations", [&] { allocate(4); });
  expect_one_more("reservations", [&] { range = reserve(granule()); });
  expect_one_more("handles", [&] { handle = create_granule(); });
  expect_one_more("mappings", [&] { map_granule(range, handle); });
  expect_one_more("libraries", [&] { load_library(); });
  expect_one_more("streams", [&] { make_stream(); });
  expect_one_more("events", [&] { make_event(); });
  expect_one_more("graphs", [&] { make_graph(); });
  expect_one_more("execs", [&] { instantiate(make_graph()); });
}

TEST_F(Controls, DestroyingAContextLeavesNothing) {
  const auto census = [] {
    std::vector<unsigned long long> counts;
    for (const char* kind :
         {"bytes", "allocations", "modules", "streams", "events", "execs", "host_registrations"})
      counts.push_back(medusa_emulator_live_count(kind));
    return counts;
  };
  const auto before = census();
  std::vector<char> host(4096);
  CUcontext other = nullptr;
  CUmodule loaded = nullptr;
  OK(cuCtxCreate(&other, nullptr, 0, 0));
  OK(cuModuleLoadData(&loaded, contract_fatbin));
  OK(cuMemHostRegister(host.data(), host.size(), 0));
  allocate(mebibyte);
  make_stream();
  make_event();
  instantiate(make_graph());
  const auto during = census();
  for (std::size_t at = 0; at < before.size(); ++at) EXPECT_GT(during[at], before[at]) << at;
  OK(cuCtxDestroy(other));
  EXPECT_EQ(census(), before);
}

}  // namespace
}  // namespace medusa::testing
