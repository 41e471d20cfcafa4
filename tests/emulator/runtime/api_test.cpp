// The runtime API as NVIDIA documents it. These also run on a GPU, with NVIDIA's libcudart.so.13.

#include <array>
#include <thread>

#include "tests/emulator/runtime/fixture.hpp"

namespace medusa::testing {
namespace {

using Runtime = runtime_test;

TEST_F(Runtime, KernelsRunInOrder) {
  launch_append(word, 1, stream);
  launch_append(word, 2, nullptr);
  unsigned digit = 3;
  void* arguments[] = {&word, &digit};
  const cudaLaunchConfig_t config{dim3(1), dim3(1), 0, stream};
  RUNTIME_OK(cudaLaunchKernelExC(&config, append_kernel(), arguments));
  EXPECT_EQ(read(), 123U);
  EXPECT_NE(cudaLaunchKernelExC(&config, &digit, arguments), cudaSuccess);
}

TEST_F(Runtime, TheLastErrorIsPerThreadAndLastsUntilItIsRead) {
  launch_append(word, 1, stream, 2048);
  EXPECT_EQ(read(), 0U);
  const cudaError_t error = cudaPeekAtLastError();
  EXPECT_NE(error, cudaSuccess);
  std::thread([] { EXPECT_EQ(cudaGetLastError(), cudaSuccess); }).join();
  EXPECT_EQ(cudaGetLastError(), error);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  EXPECT_STREQ(cudaGetErrorName(cudaErrorInvalidSymbol), "cudaErrorInvalidSymbol");
  EXPECT_STREQ(cudaGetErrorString(cudaErrorMemoryAllocation), "out of memory");
}

TEST_F(Runtime, ANewThreadUsesThePrimaryContext) {
  std::thread([&] { launch_append(word, 7, stream); }).join();
  EXPECT_EQ(read(), 7U);
  CUcontext current = nullptr;
  CUcontext primary = nullptr;
  OK(cuCtxGetCurrent(&current));
  OK(cuDevicePrimaryCtxRetain(&primary, 0));
  EXPECT_EQ(current, primary);
  OK(cuDevicePrimaryCtxRelease(0));
}

TEST_F(Runtime, DeviceVariablesAreReadAndWrittenBySymbol) {
  const unsigned hundred = 100;
  RUNTIME_OK(cudaMemcpyToSymbol(table_symbol(), &hundred, sizeof hundred, 4));
  launch_sum_table(word);
  EXPECT_EQ(read(), 108U);
  std::array<unsigned, 4> table{};
  RUNTIME_OK(cudaMemcpyFromSymbol(table.data(), table_symbol(), sizeof table));
  EXPECT_EQ(table, (std::array{1U, 100U, 3U, 4U}));
  EXPECT_EQ(cudaMemcpyToSymbol(table_symbol(), &hundred, sizeof hundred, 13), cudaErrorInvalidValue);
  EXPECT_EQ(cudaMemcpyToSymbol(&hundred, &hundred, sizeof hundred), cudaErrorInvalidSymbol);
  EXPECT_EQ(change_managed_variable(), 22U);
}

TEST_F(Runtime, LargeSharedMemoryNeedsTheOptIn) {
  constexpr int bytes = 60 << 10;
  launch_use_shared(word, bytes);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidValue);
  RUNTIME_OK(cudaFuncSetAttribute(use_shared_kernel(), cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  launch_use_shared(word, bytes);
  EXPECT_EQ(read(), unsigned{bytes});
  cudaFuncAttributes attributes{};
  RUNTIME_OK(cudaFuncGetAttributes(&attributes, use_shared_kernel()));
  EXPECT_EQ(attributes.maxDynamicSharedSizeBytes, bytes);
  int blocks = 0;
  RUNTIME_OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, use_shared_kernel(), 32, bytes));
  EXPECT_TRUE(blocks >= 1 && blocks <= 3) << blocks;
}

TEST_F(Runtime, PointersHaveTypes) {
  const auto type_of = [](const void* pointer) {
    cudaPointerAttributes attributes{};
    RUNTIME_OK(cudaPointerGetAttributes(&attributes, pointer));
    return attributes.type;
  };
  void* pinned = nullptr;
  void* managed = nullptr;
  RUNTIME_OK(cudaMallocHost(&pinned, 64));
  RUNTIME_OK(cudaMallocManaged(&managed, 64));
  EXPECT_EQ(type_of(word), cudaMemoryTypeDevice);
  EXPECT_EQ(type_of(pinned), cudaMemoryTypeHost);
  EXPECT_EQ(type_of(managed), cudaMemoryTypeManaged);
  EXPECT_EQ(type_of(&pinned), cudaMemoryTypeUnregistered);
  RUNTIME_OK(cudaFreeHost(pinned));
  RUNTIME_OK(cudaFree(managed));
  RUNTIME_OK(cudaMalloc(&managed, 0));
  EXPECT_EQ(managed, nullptr);
}

TEST_F(Runtime, RectanglesAreFilledAndCopied) {
  void* rows = nullptr;
  std::size_t pitch = 0;
  RUNTIME_OK(cudaMallocPitch(&rows, &pitch, 3, 2));
  RUNTIME_OK(cudaMemcpy2D(rows, pitch, "abcdef", 3, 3, 2, cudaMemcpyHostToDevice));
  RUNTIME_OK(cudaMemset2DAsync(rows, pitch, '-', 1, 2, stream));
  std::string text = "......";
  RUNTIME_OK(cudaMemcpy2D(text.data(), 3, rows, pitch, 2, 2, cudaMemcpyDefault));
  EXPECT_EQ(text, "-b.-e.");
  EXPECT_EQ(cudaMemcpy2D(text.data(), 1, rows, pitch, 2, 2, cudaMemcpyDefault), cudaErrorInvalidPitchValue);
  RUNTIME_OK(cudaFree(rows));
}

TEST_F(Runtime, StreamOrderedMemoryIsUsable) {
  void* pooled = nullptr;
  RUNTIME_OK(cudaMallocAsync(&pooled, 4, stream));
  RUNTIME_OK(cudaMemsetAsync(pooled, 1, 4, stream));
  RUNTIME_OK(cudaMemcpyAsync(word, pooled, 4, cudaMemcpyDeviceToDevice, stream));
  RUNTIME_OK(cudaFreeAsync(pooled, stream));
  EXPECT_EQ(read(), 0x01010101U);
}

TEST_F(Runtime, OnlyThePerThreadDefaultStreamCanCapture) {
  EXPECT_EQ(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal), cudaErrorStreamCaptureUnsupported);
  cudaGraph_t graph = capture_in_per_thread_stream(word, 6);
  launch_append(word, 1, stream);
  EXPECT_EQ(read(), 1U);
  EXPECT_EQ(run(instantiate(graph)), 6U);
}

TEST_F(Runtime, ACapturedNodeNamesItsKernelAndCanBeChanged) {
  cudaGraph_t graph = capture_appends({1});
  cudaGraphExec_t exec = instantiate(graph);
  cudaGraphNode_t node = nullptr;
  std::size_t count = 1;
  RUNTIME_OK(cudaGraphGetNodes(graph, &node, &count));
  cudaKernelNodeParams parameters{};
  RUNTIME_OK(cudaGraphKernelNodeGetParams(node, &parameters));
  EXPECT_EQ(parameters.func, append_kernel());
  EXPECT_EQ(run(exec), 1U);

  unsigned digit = 2;
  void* arguments[] = {&word, &digit};
  parameters.kernelParams = arguments;
  RUNTIME_OK(cudaGraphExecKernelNodeSetParams(exec, node, &parameters));
  EXPECT_EQ(run(exec), 12U);
  cudaGraphExecUpdateResultInfo outcome{};
  RUNTIME_OK(cudaGraphExecUpdate(exec, capture_appends({3}), &outcome));
  EXPECT_EQ(run(exec), 123U);
}

TEST_F(Runtime, AGraphIsBuiltByHandAndChanged) {
  unsigned* results = nullptr;
  RUNTIME_OK(cudaMallocHost(reinterpret_cast<void**>(&results), 2 * sizeof *results));
  cudaGraph_t graph = nullptr;
  cudaGraphNode_t fill = nullptr, kernel = nullptr, copy = nullptr;
  RUNTIME_OK(cudaGraphCreate(&graph, 0));
  cudaMemsetParams value{word, 0, 4, sizeof *word, 1, 1};
  RUNTIME_OK(cudaGraphAddMemsetNode(&fill, graph, nullptr, 0, &value));
  unsigned digit = 2;
  void* arguments[] = {&word, &digit};
  cudaGraphNodeParams launch{.type = cudaGraphNodeTypeKernel, .reserved1 = {}};
  launch.kernel = {const_cast<void*>(append_kernel()), dim3(1), dim3(1), 0, arguments};
  RUNTIME_OK(cudaGraphAddNode(&kernel, graph, &fill, nullptr, 1, &launch));
  RUNTIME_OK(cudaGraphAddMemcpyNode1D(&copy, graph, &kernel, 1, results, word, 4, cudaMemcpyDeviceToHost));
  cudaMemcpy3DParms described{};
  RUNTIME_OK(cudaGraphMemcpyNodeGetParams(copy, &described));
  EXPECT_EQ(described.srcPtr.ptr, word);
  EXPECT_EQ(described.dstPtr.ptr, results);
  cudaGraphExec_t exec = instantiate(graph);
  run(exec);

  value.value = 7;
  digit = 5;
  RUNTIME_OK(cudaGraphExecMemsetNodeSetParams(exec, fill, &value));
  RUNTIME_OK(cudaGraphExecNodeSetParams(exec, kernel, &launch));
  RUNTIME_OK(cudaGraphExecMemcpyNodeSetParams1D(exec, copy, results + 1, word, 4, cudaMemcpyDeviceToHost));
  run(exec);
  EXPECT_EQ(results[0], 42U);
  EXPECT_EQ(results[1], 75U);
  RUNTIME_OK(cudaFreeHost(results));
}

TEST_F(Runtime, DriverFunctionsAreLookedUp) {
  void* found = nullptr;
  RUNTIME_OK(cudaGetDriverEntryPointByVersion("cuMemAlloc", &found, 12000, cudaEnableDefault));
  EXPECT_EQ(found, reinterpret_cast<void*>(&cuMemAlloc));
}

TEST(RuntimeProcess, KernelsWorkAfterAResetOfTheDevice) {
  IN_OWN_PROCESS();
  for (int round = 0; round < 2; ++round) {
    unsigned* word = nullptr;
    RUNTIME_OK(cudaMallocHost(reinterpret_cast<void**>(&word), sizeof *word));
    launch_sum_table(word);
    RUNTIME_OK(cudaDeviceSynchronize());
    EXPECT_EQ(*word, 10U);
    RUNTIME_OK(cudaMemcpyToSymbol(table_symbol(), word, sizeof *word));
    RUNTIME_OK(cudaDeviceReset());
  }
}

TEST_F(Runtime, AnotherProcessOpensAnIpcHandle) {
  cudaIpcMemHandle_t handle{};
  if (is_child()) {
    read_file(std::getenv("HANDLE_FILE")).copy(handle.reserved, sizeof handle);
    void* opened = nullptr;
    RUNTIME_OK(cudaIpcOpenMemHandle(&opened, handle, cudaIpcMemLazyEnablePeerAccess));
    launch_append(static_cast<unsigned*>(opened), 9, stream);
    RUNTIME_OK(cudaDeviceSynchronize());
    RUNTIME_OK(cudaIpcCloseMemHandle(opened));
    return;
  }
  ASSERT_EQ(read(), 0U);
  RUNTIME_OK(cudaIpcGetMemHandle(&handle, word));
  const temporary_folder folder;
  write_file(folder / "handle", {handle.reserved, sizeof handle});
  expect_child_passes({{"HANDLE_FILE", folder / "handle"}});
  EXPECT_EQ(read(), 9U);
}

TEST_F(Runtime, AnotherProcessOpensAnInterprocessEvent) {
  cudaIpcEventHandle_t handle{};
  cudaEvent_t event = nullptr;
  if (is_child()) {
    read_file(std::getenv("HANDLE_FILE")).copy(handle.reserved, sizeof handle);
    RUNTIME_OK(cudaIpcOpenEventHandle(&event, handle));
    EXPECT_EQ(cudaEventQuery(event), cudaErrorNotReady);
    RUNTIME_OK(cudaEventDestroy(event));
    return;
  }
  RUNTIME_OK(cudaEventCreateWithFlags(&event, cudaEventInterprocess | cudaEventDisableTiming));
  RUNTIME_OK(cudaIpcGetEventHandle(&handle, event));
  const temporary_folder folder;
  write_file(folder / "handle", {handle.reserved, sizeof handle});
  const gate held(stream);
  RUNTIME_OK(cudaEventRecord(event, stream));
  expect_child_passes({{"HANDLE_FILE", folder / "handle"}});
  EXPECT_FALSE(held.passed());
  RUNTIME_OK(cudaEventDestroy(event));
}

}  // namespace
}  // namespace medusa::testing
