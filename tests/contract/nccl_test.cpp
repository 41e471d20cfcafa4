// What Medusa and the stand-in assume of NCCL.

#include <algorithm>
#include <thread>
#include <utility>

#include "tests/contract/nccl_fixture.hpp"
#include "tests/support/nccl.hpp"

namespace medusa::testing {
namespace {

using words = std::vector<unsigned>;

class Nccl : public nccl_test {
 protected:
  static std::ptrdiff_t count_of(CUgraphNodeType type, CUgraph graph) {
    const std::vector<CUgraphNode> nodes = nodes_of(graph);
    return std::count_if(nodes.begin(), nodes.end(), [&](CUgraphNode node) { return type_of(node) == type; });
  }

  // As at a restore, the call has run only on memory that is not registered.
  void expect_captured_sum_in(void* buffer) {
    warm_up();
    CUgraphExec exec = instantiate(
        capture([&] { OK(ncclAllReduce(buffer, buffer, 1, ncclUint32, ncclSum, comm, stream)); }));
    write(reinterpret_cast<CUdeviceptr>(buffer), 5 + rank);
    run(exec);
    EXPECT_EQ(download(buffer, 1), words{11});
  }

  // Every rank sends to the next.
  void pass_on(const void* sent, void* received) {
    OK(ncclGroupStart());
    OK(ncclSend(sent, 1, ncclUint32, (rank + 1) % size, comm, stream));
    OK(ncclRecv(received, 1, ncclUint32, (rank + size - 1) % size, comm, stream));
    OK(ncclGroupEnd());
  }
};

TEST_F(Nccl, ACommunicatorDescribesItselfAndSplits) {
  ON_RANKS(2);
  int version = 0;
  int answer = -1;
  OK(ncclGetVersion(&version));
  if (rank == 0) note("NCCL's version", version);
  OK(ncclCommCount(comm, &answer));
  EXPECT_EQ(answer, 2);
  OK(ncclCommUserRank(comm, &answer));
  EXPECT_EQ(answer, rank);
  OK(ncclCommCuDevice(comm, &answer));
  EXPECT_EQ(answer, 0);
  ncclComm_t reversed = nullptr;
  OK(ncclCommSplit(comm, 0, size - rank, &reversed, nullptr));
  OK(ncclCommUserRank(reversed, &answer));
  EXPECT_EQ(answer, 1 - rank);
  OK(ncclCommDestroy(reversed));
}

TEST_F(Nccl, EachCallPutsItsDataInRankOrder) {
  ON_RANKS(2);
  void* input = upload(rank == 0 ? words{1, 2} : words{10, 20});
  const auto expect = [&](const words& on_first, const words& on_second,
                          const std::function<void(void*)>& call) {
    void* output = upload({0, 0});
    call(output);
    EXPECT_EQ(download(output, 2), rank == 0 ? on_first : on_second);
  };
  constexpr ncclDataType_t type = ncclUint32;
  expect({11, 22}, {11, 22}, [&](void* to) { OK(ncclAllReduce(input, to, 2, type, ncclSum, comm, stream)); });
  expect({0, 0}, {10, 20}, [&](void* to) { OK(ncclReduce(input, to, 2, type, ncclMax, 1, comm, stream)); });
  expect({10, 0}, {40, 0},
         [&](void* to) { OK(ncclReduceScatter(input, to, 1, type, ncclProd, comm, stream)); });
  expect({10, 20}, {10, 20}, [&](void* to) { OK(ncclBroadcast(input, to, 2, type, 1, comm, stream)); });
  expect({1, 10}, {1, 10}, [&](void* to) { OK(ncclAllGather(input, to, 1, type, comm, stream)); });
  if (nccl_has_gather_and_scatter()) {
    expect({1, 10}, {2, 20}, [&](void* to) { OK(ncclAlltoAll(input, to, 1, type, comm, stream)); });
    expect({1, 10}, {0, 0}, [&](void* to) { OK(ncclGather(input, to, 1, type, 0, comm, stream)); });
    expect({10, 0}, {20, 0}, [&](void* to) { OK(ncclScatter(input, to, 1, type, 1, comm, stream)); });
  }
  expect({10, 0}, {1, 0}, [&](void* to) { pass_on(input, to); });
  OK(ncclBcast(input, 2, type, 0, comm, stream));
  EXPECT_EQ(download(input, 2), (words{1, 2}));
}

TEST_F(Nccl, GraphLaunchesMixWithEagerCalls) {
  ON_RANKS(2);
  warm_up();
  CUgraph graph = capture([&] {
    OK(launch(append, word, rank + 1));
    OK(sum_word());
    OK(launch(append, word, 1));
  });
  EXPECT_GT(count_of(CU_GRAPH_NODE_TYPE_KERNEL, graph), 2);
  if (rank == 0) {
    observe("kernel nodes of one all-reduce", count_of(CU_GRAPH_NODE_TYPE_KERNEL, graph) - 2);
    observe("its host nodes", count_of(CU_GRAPH_NODE_TYPE_HOST, graph));
    observe("its event wait nodes", count_of(CU_GRAPH_NODE_TYPE_WAIT_EVENT, graph));
    observe("its event record nodes", count_of(CU_GRAPH_NODE_TYPE_EVENT_RECORD, graph));
  }
  CUgraphExec exec = instantiate(graph);
  for (int step = 0; step < 3; ++step) {
    EXPECT_EQ(run(exec), 31U);
    OK(sum_word());
    EXPECT_EQ(read(word), 62U);
  }
}

TEST_F(Nccl, AGroupAddsItsNodesAtItsEnd) {
  ON_RANKS(2);
  void* received = upload({0});
  pass_on(word_pointer(), received);
  OK(cuStreamSynchronize(stream));
  CUgraph graph = make_graph();
  OK(cuStreamBeginCaptureToGraph(stream, graph, nullptr, nullptr, 0, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(launch(store, word, 5 + rank));
  OK(ncclGroupStart());
  pass_on(word_pointer(), received);
  EXPECT_EQ(nodes_of(graph).size(), 1U);
  OK(ncclGroupEnd());
  EXPECT_GT(nodes_of(graph).size(), 1U);
  OK(cuStreamEndCapture(stream, &graph));
  run(instantiate(graph));
  EXPECT_EQ(download(received, 1)[0], 6U - rank);
}

// As at a restore: the other nodes exist, and one capture puts each call at its place.
TEST_F(Nccl, CallsGoIntoAnExistingGraphAtChosenNodes) {
  ON_RANKS(2);
  warm_up();
  CUgraph graph = make_graph();
  CUgraphNode others[] = {add_append(graph, 1), add_append(graph, 2), add_append(graph, 3)};
  OK(cuStreamBeginCaptureToGraph(stream, graph, nullptr, nullptr, 0, CU_STREAM_CAPTURE_MODE_RELAXED));
  for (const int at : {0, 1}) {
    OK(cuStreamUpdateCaptureDependencies(stream, &others[at], nullptr, 1,
                                         CU_STREAM_SET_CAPTURE_DEPENDENCIES));
    OK(sum_word());
    CUstreamCaptureStatus status{};
    const CUgraphNode* last = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    std::size_t count = 0;
    OK(cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &last, &edges, &count));
    for (CUgraphNode node : std::vector(last, last + count))
      OK(cuGraphAddDependencies(graph, &node, &others[at + 1], nullptr, 1));
  }
  OK(cuStreamEndCapture(stream, &graph));
  EXPECT_EQ(run(instantiate(graph)), 443U);
}

// As at a restore: only the node before the call exists while it is captured, on a stream that is then
// destroyed. Another thread adds the rest and instantiates the graph, while this one goes on using the
// communicator.
TEST_F(Nccl, AnotherThreadCanFinishAGraphAfterItsCalls) {
  ON_RANKS(2);
  warm_up();
  CUgraph graph = make_graph();
  CUgraphNode before = add_append(graph, 2);
  CUstream own = nullptr;
  OK(cuStreamCreate(&own, CU_STREAM_NON_BLOCKING));
  OK(cuStreamBeginCaptureToGraph(own, graph, &before, nullptr, 1, CU_STREAM_CAPTURE_MODE_RELAXED));
  OK(sum_word(own));
  CUstreamCaptureStatus status{};
  const CUgraphNode* last = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  OK(cuStreamGetCaptureInfo(own, &status, nullptr, nullptr, &last, &edges, &count));
  const std::vector<CUgraphNode> ends(last, last + count);
  OK(cuStreamEndCapture(own, &graph));
  OK(cuStreamDestroy(own));

  CUgraphExec exec = nullptr;
  std::jthread builder([&] {
    OK(cuCtxSetCurrent(context));
    CUgraphNode first = add_append(graph, 1);
    CUgraphNode after = add_append(graph, 3);
    OK(cuGraphAddDependencies(graph, &first, &before, nullptr, 1));
    for (CUgraphNode end : ends) OK(cuGraphAddDependencies(graph, &end, &after, nullptr, 1));
    exec = instantiate(graph);
  });
  for (int call = 0; call < 5; ++call) OK(sum_word());
  builder.join();
  EXPECT_EQ(run(exec), 243U);
}

// Medusa gives such memory its address by serving the reservation.
TEST_F(Nccl, ItsAllocationsAreMappedMemory) {
  ON_RANKS(1);
  void* buffer = nullptr;
  OK(ncclMemAlloc(&buffer, 100));
  CUmemGenericAllocationHandle handle = 0;
  const CUresult retained = cuMemRetainAllocationHandle(&handle, buffer);
  observe("cuMemRetainAllocationHandle of ncclMemAlloc's memory", retained);
  if (retained == CUDA_SUCCESS) OK(cuMemRelease(handle));
  write(reinterpret_cast<CUdeviceptr>(buffer), 7);
  EXPECT_EQ(download(buffer, 1), words{7});
  OK(ncclMemFree(buffer));
}

TEST_F(Nccl, ACallOnARegisteredBufferCanBeCapturedAfterAWarmUpOnAnother) {
  ON_RANKS(2);
  void* buffer = nullptr;
  void* handle = nullptr;
  OK(ncclMemAlloc(&buffer, mebibyte));
  at_end([=] { ncclMemFree(buffer); });
  OK(ncclCommRegister(comm, buffer, mebibyte, &handle));
  at_end([this, handle] { ncclCommDeregister(comm, handle); });
  expect_captured_sum_in(buffer);
}

TEST_F(Nccl, ACallOnAWindowCanBeCapturedAfterAWarmUpOnAnotherBuffer) {
  if (!nccl_has_windows()) GTEST_SKIP() << "this NCCL has no windows";
  if (device_count() < 2) GTEST_SKIP() << "a window needs a device for each of two ranks";
  ON_RANKS(2, {"NCCL_HOSTID", "one"}, {"MEDUSA_TEST_OWN_DEVICE", "1"});
  void* buffer = nullptr;
  ncclWindow_t window = nullptr;
  OK(ncclMemAlloc(&buffer, mebibyte));
  at_end([=] { ncclMemFree(buffer); });
  OK(ncclCommWindowRegister(comm, buffer, mebibyte, &window, NCCL_WIN_COLL_SYMMETRIC));
  at_end([this, window] { ncclCommWindowDeregister(comm, window); });
  // It depends on the links between the GPUs.
  if (rank == 0) note("a window among two ranks has a handle", window != nullptr ? "yes" : "no");
  // A kernel that gets the handle gets a pointer, and so cannot be restored.
  CUmemorytype type{};
  if (window != nullptr) {
    OK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, reinterpret_cast<CUdeviceptr>(window)));
    EXPECT_EQ(type, CU_MEMORYTYPE_DEVICE);
  }
  expect_captured_sum_in(buffer);
}

TEST_F(Nccl, AFirstCallUnderCaptureFailsOrWorks) {
  ON_RANKS(2);
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(launch(store, word, 4));
  const ncclResult_t result = sum_word();
  if (rank == 0) observe("a communicator's first call, under capture", ncclGetErrorString(result));
  CUgraph graph = nullptr;
  const CUresult ended = cuStreamEndCapture(stream, &graph);
  if (ended == CUDA_SUCCESS) at_end([=] { cuGraphDestroy(graph); });
  if (result == ncclSuccess) {
    OK(ended);
    EXPECT_EQ(run(instantiate(graph)), 8U);
  }
}

TEST_F(Nccl, DestroyingACommunicatorWaitsForItsGraphs) {
  ON_RANKS(2);
  warm_up();
  CUgraph graph = nullptr;
  CUgraphExec exec = nullptr;
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(sum_word());
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuGraphInstantiateWithFlags(&exec, graph, 0));
  OK(cuGraphDestroy(graph));
  std::atomic<bool> graph_going = false;
  std::jthread destroyer([&] {
    cuCtxSetCurrent(context);
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    graph_going = true;
    cuGraphExecDestroy(exec);
  });
  OK(ncclCommDestroy(std::exchange(comm, nullptr)));
  EXPECT_TRUE(graph_going);
}

TEST_F(Nccl, ACallCanAddNoNode) {
  ON_RANKS(1);
  EXPECT_TRUE(nodes_of(capture([&] { OK(sum_word()); })).empty());
}

}  // namespace
}  // namespace medusa::testing
