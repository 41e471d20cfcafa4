// Mistakes that a GPU punishes only sometimes, and the emulator always. tests/contract has the rest.

#include <gmock/gmock.h>
#include <unistd.h>

#include <bit>
#include <cmath>
#include <filesystem>
#include <iostream>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

using ::testing::HasSubstr;
using Strictness = driver_test;

bool is_poison(unsigned value) { return std::isnan(std::bit_cast<float>(value)); }

TEST_F(Strictness, AddressesAndHandlesDifferInEveryProcess) {
  if (is_child()) {
    CUdeviceptr global = 0;
    OK(cuModuleGetGlobal(&global, nullptr, module, "counter"));
    std::cerr << word << ' ' << global << ' ' << reserve(granule()) << ' ' << context << ' ' << store << ' '
              << stream;
    return;
  }
  std::istringstream first(run_child().err);
  std::istringstream second(run_child().err);
  for (int field = 0; field < 6; ++field) {
    std::string one;
    std::string other;
    first >> one;
    second >> other;
    EXPECT_NE(one, other) << field;
  }
}

TEST_F(Strictness, FreshMemoryIsPoisoned) {
  const CUdeviceptr mapped = reserve(granule());
  map_granule(mapped);
  CUdeviceptr pooled = 0;
  OK(cuMemAllocAsync(&pooled, 64, stream));
  EXPECT_TRUE(is_poison(read(allocate(4 * mebibyte) + 3 * mebibyte)));
  EXPECT_TRUE(is_poison(read(mapped)));
  EXPECT_TRUE(is_poison(read(pooled)));
  EXPECT_TRUE(is_poison(*allocate_pinned(4)));
  OK(cuMemFreeAsync(pooled, stream));
}

TEST_F(Strictness, AKernelSeesPoisonAtAReusedAddress) {
  CUdeviceptr address = 0;
  OK(cuMemAlloc(&address, 64));
  write(address, 7);
  OK(cuMemFree(address));
  ASSERT_EQ(allocate(64), address);
  void* arguments[] = {&word, &address};
  OK(cuLaunchKernel(function("copy_word"), 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
  EXPECT_TRUE(is_poison(read(word)));
}

TEST_F(Strictness, OneWordPastAnAllocationFaultsAndTheKernelIsNamed) {
  if (!is_child()) {
    const outcome result = run_child();
    EXPECT_EQ(result.status, 0) << result;
    EXPECT_THAT(result.err, HasSubstr("CUDA_ERROR_ILLEGAL_ADDRESS: kernel store"));
    return;
  }
  OK(launch(store, allocate(100) + 100, 1));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Strictness, AGraphFaultsOnFreedMemory) {
  IN_OWN_PROCESS();
  CUdeviceptr address = 0;
  OK(cuMemAlloc(&address, 4));
  CUgraphExec exec = instantiate(capture([&] { OK(launch(store, address, 1)); }));
  OK(cuMemFree(address));
  OK(cuGraphLaunch(exec, stream));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Strictness, UnmappingDoesNotWaitForAKernelThatNeedsTheMemory) {
  IN_OWN_PROCESS();
  const CUdeviceptr address = reserve(granule());
  map_granule(address);
  gate held(stream);
  OK(launch(store, address, 1));
  OK(cuMemUnmap(address, granule()));
  held.open();
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Strictness, AKernelCannotReachPageableMemory) {
  IN_OWN_PROCESS();
  unsigned local = 0;
  OK(launch(store, reinterpret_cast<CUdeviceptr>(&local), 1));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Strictness, AKernelCannotReachAnotherDeviceWithoutPeerAccess) {
  IN_OWN_PROCESS({"MEDUSA_EMULATOR_DEVICES", "2"});
  CUcontext peer = nullptr;
  CUdeviceptr remote = 0;
  OK(cuCtxCreate(&peer, nullptr, 0, 1));
  OK(cuMemAlloc(&remote, 4));
  OK(cuCtxPopCurrent(nullptr));
  OK(launch(store, remote, 1));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
}

TEST_F(Strictness, AGraphFaultsOnceItsModuleIsUnloaded) {
  IN_OWN_PROCESS();
  CUgraphExec exec = instantiate(capture([&] { OK(launch(store, word, 1)); }));
  OK(cuModuleUnload(module));
  OK(cuGraphLaunch(exec, stream));
  EXPECT_EQ(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_INSTRUCTION);
}

TEST_F(Strictness, AMissingEdgeChangesTheResult) {
  CUgraph graph = make_graph();
  add_append(graph, 1);
  add_append(graph, 2);
  EXPECT_EQ(run(instantiate(graph)), 21U);
}

TEST_F(Strictness, ADestroyedHandleStaysInvalid) {
  CUstream destroyed = nullptr;
  OK(cuStreamCreate(&destroyed, 0));
  OK(cuStreamDestroy(destroyed));
  make_stream();
  EXPECT_EQ(cuStreamSynchronize(destroyed), CUDA_ERROR_INVALID_HANDLE);
}

TEST_F(Strictness, ACallbackCannotCallTheDriver) {
  CUresult status = CUDA_SUCCESS;
  OK(cuLaunchHostFunc(
      stream, [](void* result) { *static_cast<CUresult*>(result) = cuCtxSynchronize(); }, &status));
  OK(cuStreamSynchronize(stream));
  EXPECT_EQ(status, CUDA_ERROR_NOT_PERMITTED);
}

TEST_F(Strictness, DestroyingAContextEndsAKernelThatSpins) {
  CUcontext other = nullptr;
  CUmodule loaded = nullptr;
  CUfunction spin = nullptr;
  CUdeviceptr flag = 0;
  OK(cuCtxCreate(&other, nullptr, 0, 0));
  OK(cuModuleLoadData(&loaded, contract_fatbin));
  OK(cuModuleGetFunction(&spin, loaded, "spin_until_set"));
  OK(cuMemAlloc(&flag, 4));
  OK(cuMemsetD32(flag, 0, 1));
  OK(launch(spin, flag, 0, CU_STREAM_LEGACY));
  EXPECT_EQ(cuStreamQuery(CU_STREAM_LEGACY), CUDA_ERROR_NOT_READY);
  OK(cuCtxDestroy(other));
}

TEST_F(Strictness, OneCallGivesEveryEdgeTheFirstRecord) {
  CUgraph graph = make_graph();
  const CUgraphNode nodes[] = {add_append(graph, 1), add_append(graph, 2), add_append(graph, 3)};
  const CUgraphEdgeData records[] = {
      {}, {CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC}};
  OK(cuGraphAddDependencies(graph, nodes, nodes + 1, records, 2));
  CUgraphNode from = nullptr;
  CUgraphEdgeData data = records[1];
  std::size_t count = 1;
  OK(cuGraphNodeGetDependencies(nodes[2], &from, &data, &count));
  EXPECT_EQ(data.type, CU_GRAPH_DEPENDENCY_TYPE_DEFAULT);
}

TEST_F(Strictness, AFunctionDoesNotInheritItsKernelsAttributes) {
  constexpr int bytes = 64 << 10;
  CUkernel kernel = nullptr;
  CUfunction derived = nullptr;
  OK(cuLibraryGetKernel(&kernel, load_library(), "use_shared"));
  OK(cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes, kernel, 0));
  OK(cuKernelGetFunction(&derived, kernel));
  OK(launch(reinterpret_cast<CUfunction>(kernel), word, bytes, stream, bytes));
  EXPECT_EQ(launch(derived, word, bytes, stream, bytes), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Strictness, AConditionalNodeRunsTheBranchOfItsDefault) {
  const auto result = [&](CUgraphConditionalNodeType type, unsigned bodies, unsigned value) {
    CUgraph graph = make_graph();
    CUgraphNodeParams parameters{.type = CU_GRAPH_NODE_TYPE_CONDITIONAL};
    parameters.conditional = {.type = type, .size = bodies, .ctx = context};
    OK(cuGraphConditionalHandleCreate(&parameters.conditional.handle, graph, context, value,
                                      CU_GRAPH_COND_ASSIGN_DEFAULT));
    CUgraphNode added = nullptr;
    OK(cuGraphAddNode(&added, graph, nullptr, nullptr, 0, &parameters));
    for (unsigned body = 0; body < bodies; ++body)
      add_append(parameters.conditional.phGraph_out[body], body + 1);
    return run(instantiate(graph));
  };
  EXPECT_EQ(result(CU_GRAPH_COND_TYPE_IF, 1, 0), 0U);
  EXPECT_EQ(result(CU_GRAPH_COND_TYPE_IF, 2, 0), 2U);
  EXPECT_EQ(result(CU_GRAPH_COND_TYPE_IF, 2, 5), 1U);
  EXPECT_EQ(result(CU_GRAPH_COND_TYPE_SWITCH, 3, 2), 3U);
  EXPECT_EQ(result(CU_GRAPH_COND_TYPE_SWITCH, 3, 3), 0U);
  EXPECT_EQ(result(CU_GRAPH_COND_TYPE_WHILE, 1, 0), 0U);
  EXPECT_THROW(result(CU_GRAPH_COND_TYPE_WHILE, 1, 1), std::runtime_error);
}

TEST_F(Strictness, WhatIsNotEmulatedIsAbsentOrNamed) {
  void* address = &address;
  OK(cuGetProcAddress("cuArrayCreate", &address, 13000, 0, nullptr));
  EXPECT_EQ(address, nullptr);
  const void* table = nullptr;
  const CUuuid id{};
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(cuGetExportTable(&table, &id), CUDA_ERROR_NOT_SUPPORTED);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("not emulated: cuGetExportTable"));
}

TEST_F(Strictness, AnImportedEventFailsOnceItsExporterHasDestroyedIt) {
  CUipcEventHandle handle{};
  CUevent event = nullptr;
  if (is_child()) {
    const std::string file = std::getenv("HANDLE_FILE");
    read_file(file).copy(handle.reserved, sizeof handle);
    OK(cuIpcOpenEventHandle(&event, handle));
    std::cout << "opened\n" << std::flush;
    while (std::filesystem::exists(file)) usleep(1000);
    EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_INVALID_HANDLE);
    EXPECT_EQ(cuEventRecord(event, stream), CUDA_ERROR_INVALID_HANDLE);
    EXPECT_EQ(cuStreamWaitEvent(stream, event, 0), CUDA_ERROR_INVALID_HANDLE);
    OK(cuEventDestroy(event));
    EXPECT_EQ(cuIpcOpenEventHandle(&event, handle), CUDA_ERROR_INVALID_HANDLE);
    return;
  }
  OK(cuEventCreate(&event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING));
  OK(cuIpcGetEventHandle(&handle, event));
  const temporary_folder folder;
  write_file(folder / "handle", {handle.reserved, sizeof handle});
  process importer(child_command(), child_environment({{"HANDLE_FILE", folder / "handle"}}));
  importer.wait_for_output("opened");
  OK(cuEventDestroy(event));
  std::filesystem::remove(folder / "handle");
  const outcome result = importer.wait();
  expect_passed(result);
  EXPECT_THAT(result.err, HasSubstr("used after its exporter has destroyed it"));
}

TEST_F(Strictness, AFunctionThatOnlyHasToExistSaysThatItIsNotEmulated) {
  if (!is_child()) {
    const outcome result = run_child();
    expect_passed(result);
    EXPECT_THAT(result.err, HasSubstr("not emulated: cuGreenCtxCreate"));
    return;
  }
  CUgreenCtx green = nullptr;
  EXPECT_EQ(cuGreenCtxCreate(&green, nullptr, 0, CU_GREEN_CTX_DEFAULT_STREAM), CUDA_ERROR_NOT_SUPPORTED);
}

}  // namespace
}  // namespace medusa::testing
