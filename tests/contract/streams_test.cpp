// Stream order, events, and the rules of stream capture.

#include <utility>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

using Streams = driver_test;

TEST_F(Streams, WorkRunsLaterAndInOrder) {
  gate held(stream);
  CUevent done = make_event();
  OK(launch(append, word, 1));
  OK(launch(append, word, 2));
  OK(cuEventRecord(done, stream));
  EXPECT_EQ(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(cuEventQuery(done), CUDA_ERROR_NOT_READY);
  held.open();
  OK(cuEventSynchronize(done));
  EXPECT_EQ(read(word), 12U);
}

TEST_F(Streams, AWaitIsForTheRecordBeforeIt) {
  CUstream other = make_stream();
  CUevent event = make_event();
  gate held(other);
  OK(launch(append, word, 1, other));
  OK(cuEventRecord(event, other));
  OK(cuStreamWaitEvent(stream, event, 0));
  OK(cuEventRecord(event, make_stream()));
  OK(launch(append, word, 2));
  EXPECT_EQ(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
  held.open();
  EXPECT_EQ(read(word), 12U);
}

TEST_F(Streams, TheLegacyStreamOrdersBlockingStreams) {
  CUstream first = make_stream(CU_STREAM_DEFAULT);
  const gate held(first, 0.05);
  OK(launch(append, word, 1, first));
  OK(launch(append, word, 2, CU_STREAM_LEGACY));
  OK(launch(append, word, 3, CU_STREAM_PER_THREAD));
  OK(cuStreamSynchronize(CU_STREAM_PER_THREAD));
  EXPECT_EQ(read(word), 123U);
}

TEST_F(Streams, ANonBlockingStreamIgnoresTheLegacyStream) {
  const gate held(CU_STREAM_LEGACY);
  OK(launch(store, word, 7));
  EXPECT_EQ(read(word), 7U);
  EXPECT_FALSE(held.passed());
}

TEST_F(Streams, ADestroyedStreamFinishesItsWork) {
  CUstream doomed = nullptr;
  OK(cuStreamCreate(&doomed, CU_STREAM_NON_BLOCKING));
  OK(launch(store, word, 7, doomed));
  OK(cuStreamDestroy(doomed));
  OK(cuCtxSynchronize());
  EXPECT_EQ(read(word), 7U);
}

TEST_F(Streams, AStreamWaitsForAWord) {
  unsigned* flag = allocate_pinned(sizeof(unsigned));
  *flag = 1;
  OK(cuStreamWaitValue32(stream, reinterpret_cast<CUdeviceptr>(flag), 2, CU_STREAM_WAIT_VALUE_GEQ));
  EXPECT_EQ(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
  std::atomic_ref<unsigned>(*flag).store(3);
  OK(cuStreamSynchronize(stream));
}

TEST_F(Streams, OnlyTimingEventsHaveTimes) {
  CUevent start = make_event(CU_EVENT_DEFAULT);
  CUevent end = make_event(CU_EVENT_DEFAULT);
  CUevent untimed = make_event();
  for (CUevent event : {start, untimed, end}) OK(cuEventRecord(event, stream));
  OK(cuStreamSynchronize(stream));
  float milliseconds = -1;
  OK(cuEventElapsedTime(&milliseconds, start, end));
  EXPECT_GE(milliseconds, 0);
  EXPECT_EQ(cuEventElapsedTime(&milliseconds, start, untimed), CUDA_ERROR_INVALID_HANDLE);
}

class Capture : public driver_test {
 protected:
  void begin(CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) {
    OK(cuStreamBeginCapture(stream, mode));
  }

  void order(CUstream first, CUstream second) {
    CUevent event = make_event();
    OK(cuEventRecord(event, first));
    OK(cuStreamWaitEvent(second, event, 0));
  }

  static void relax() {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  }

  CUresult try_to_allocate() {
    CUdeviceptr address = 0;
    const CUresult status = cuMemAlloc(&address, 4);
    if (status == CUDA_SUCCESS) at_end([=] { cuMemFree(address); });
    return status;
  }

  std::vector<CUgraphNode> frontier() {
    CUstreamCaptureStatus status{};
    const CUgraphNode* nodes = nullptr;
    std::size_t count = 0;
    OK(cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, nullptr, &count));
    EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
    return {nodes, nodes + count};
  }
};

TEST_F(Capture, RunsNothingUntilTheGraphIsLaunched) {
  CUgraph graph = capture([&] { OK(launch(store, word, 7)); });
  EXPECT_EQ(read(word), 0U);
  EXPECT_EQ(run(instantiate(graph)), 7U);
}

TEST_F(Capture, EventsForkAndJoinWithoutNodes) {
  CUstream side = make_stream();
  CUgraph graph = capture([&] {
    OK(launch(append, word, 1));
    order(stream, side);
    OK(launch(append, word, 2, side));
    OK(launch(store, word + 4, 9));
    order(side, stream);
    EXPECT_EQ(frontier().size(), 2U);
    OK(launch(append, word, 3));
  });
  std::size_t edges = 0;
  OK(cuGraphGetEdges(graph, nullptr, nullptr, nullptr, &edges));
  EXPECT_EQ(nodes_of(graph).size(), 4U);
  EXPECT_EQ(edges, 4U);
  EXPECT_EQ(run(instantiate(graph)), 123U);
}

TEST_F(Capture, AForkMustRejoin) {
  CUstream side = make_stream();
  begin();
  order(stream, side);
  OK(launch(store, word, 1, side));
  EXPECT_EQ(end_capture(), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

TEST_F(Capture, CannotWaitForWorkOutsideIt) {
  CUevent outside = make_event();
  CUstream other = make_stream();
  const gate held(other);
  OK(cuEventRecord(outside, other));
  begin();
  EXPECT_EQ(cuStreamWaitEvent(stream, outside, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  EXPECT_EQ(end_capture(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Capture, ExternalEventsBecomeNodes) {
  CUevent awaited = make_event();
  CUevent recorded = make_event();
  CUgraph graph = capture([&] {
    OK(cuStreamWaitEvent(stream, awaited, CU_EVENT_WAIT_EXTERNAL));
    OK(cuEventRecordWithFlags(recorded, stream, CU_EVENT_RECORD_EXTERNAL));
  });
  const std::vector<CUgraphNode> nodes = nodes_of(graph);
  ASSERT_EQ(nodes.size(), 2U);
  CUevent found = nullptr;
  OK(cuGraphEventWaitNodeGetEvent(nodes[0], &found));
  EXPECT_EQ(found, awaited);
  OK(cuGraphEventRecordNodeGetEvent(nodes[1], &found));
  EXPECT_EQ(found, recorded);
}

TEST_F(Capture, TheLegacyStreamCannotCapture) {
  EXPECT_EQ(cuStreamBeginCapture(CU_STREAM_LEGACY, CU_STREAM_CAPTURE_MODE_GLOBAL),
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

TEST_F(Capture, OfABlockingStreamForbidsTheLegacyStream) {
  stream = make_stream(CU_STREAM_DEFAULT);
  begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  CUstreamCaptureStatus status{};
  EXPECT_EQ(cuStreamIsCapturing(CU_STREAM_LEGACY, &status), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  EXPECT_EQ(frontier().size(), 0U);
  EXPECT_EQ(launch(store, word, 1, CU_STREAM_LEGACY), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  EXPECT_EQ(end_capture(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Capture, AnUnsafeCallInvalidatesIt) {
  begin();
  EXPECT_EQ(try_to_allocate(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  CUstreamCaptureStatus status{};
  OK(cuStreamIsCapturing(stream, &status));
  EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  EXPECT_EQ(launch(store, word, 1), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  EXPECT_EQ(end_capture(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Capture, GlobalModeBindsOtherThreads) {
  begin();
  on_other_thread([&] { EXPECT_EQ(try_to_allocate(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED); });
  EXPECT_EQ(end_capture(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Capture, ThreadLocalModeDoesNot) {
  begin(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  on_other_thread([&] { EXPECT_EQ(try_to_allocate(), CUDA_SUCCESS); });
  EXPECT_EQ(end_capture(), CUDA_SUCCESS);
}

TEST_F(Capture, ARelaxedThreadBuildsGraphsAndCopiesBesideIt) {
  CUstream own = make_stream();
  begin();
  on_other_thread([&] {
    relax();
    EXPECT_EQ(try_to_allocate(), CUDA_SUCCESS);
    CUgraph graph = make_graph();
    add_append(graph, 7);
    CUgraphExec exec = instantiate(graph);
    unsigned value = 0;
    OK(cuGraphUpload(exec, own));
    OK(cuGraphLaunch(exec, own));
    OK(cuMemcpyDtoHAsync(&value, word, sizeof value, own));
    OK(cuStreamSynchronize(own));
    EXPECT_EQ(value, 7U);
  });
  EXPECT_EQ(end_capture(), CUDA_SUCCESS);
}

TEST_F(Capture, OnlyARelaxedThreadCanSafelyDestroyGraphsBesideIt) {
  CUgraph graph = nullptr;
  CUgraphExec exec = nullptr;
  // Returns whether the capture survives. It first makes what the other thread is to destroy.
  const auto survives = [&](const std::function<void()>& work) {
    OK(cuGraphCreate(&graph, 0));
    add_append(graph, 1);
    OK(cuGraphInstantiateWithFlags(&exec, graph, 0));
    begin();
    on_other_thread(work);
    const bool is_intact = end_capture() == CUDA_SUCCESS;
    if (exec != nullptr) OK(cuGraphExecDestroy(exec));
    if (graph != nullptr) OK(cuGraphDestroy(graph));
    return is_intact;
  };
  const auto destroy_exec = [&] {
    if (cuGraphExecDestroy(exec) == CUDA_SUCCESS) exec = nullptr;
  };
  const auto destroy_graph = [&] {
    if (cuGraphDestroy(graph) == CUDA_SUCCESS) graph = nullptr;
  };
  observe("it survives cuGraphExecDestroy in the global mode", survives(destroy_exec));
  observe_quirk("graph-destroy-is-unsafe", !survives(destroy_graph));
  EXPECT_TRUE(survives([&] {
    relax();
    OK(cuGraphExecDestroy(std::exchange(exec, nullptr)));
    OK(cuGraphDestroy(std::exchange(graph, nullptr)));
  }));
}

TEST_F(Capture, TheCapturingThreadCanRelaxForAMoment) {
  CUstream own = make_stream();
  on_other_thread([&] {
    begin();
    relax();
    OK(cuMemsetD32Async(word, 7, 1, own));
    OK(cuStreamSynchronize(own));
    EXPECT_EQ(end_capture(), CUDA_SUCCESS);
  });
  EXPECT_EQ(read(word), 7U);
}

TEST_F(Capture, SynchronizingTheContextInvalidatesItInAnyMode) {
  begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  on_other_thread([&] {
    relax();
    EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  });
  EXPECT_EQ(end_capture(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(Capture, AGraphCannotBeLaunchedIntoIt) {
  CUgraphExec exec = instantiate(capture([&] { OK(launch(store, word, 7)); }));
  begin();
  EXPECT_EQ(cuGraphLaunch(exec, stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  observe("ending the capture afterwards", end_capture());
}

TEST_F(Capture, ContinuesAGraphAtChosenNodes) {
  CUgraph graph = make_graph();
  CUgraphNode first = add_append(graph, 1);
  OK(cuStreamBeginCaptureToGraph(stream, graph, &first, nullptr, 1, CU_STREAM_CAPTURE_MODE_RELAXED));
  OK(launch(append, word, 2));
  CUgraphNode third = add_append(graph, 3, frontier());
  OK(cuStreamUpdateCaptureDependencies(stream, &third, nullptr, 1, CU_STREAM_SET_CAPTURE_DEPENDENCIES));
  OK(launch(append, word, 4));
  CUgraph ended = nullptr;
  OK(cuStreamEndCapture(stream, &ended));
  EXPECT_EQ(ended, graph);
  EXPECT_EQ(run(instantiate(graph)), 1234U);
}

TEST_F(Capture, StreamOrderedAllocationBecomesNodes) {
  CUgraph graph = capture([&] {
    CUdeviceptr address = 0;
    OK(cuMemAllocAsync(&address, 64, stream));
    OK(launch(store, address, 7));
    OK(cuMemcpyDtoDAsync(word, address, 4, stream));
    OK(cuMemFreeAsync(address, stream));
  });
  EXPECT_EQ(type_of(nodes_of(graph).front()), CU_GRAPH_NODE_TYPE_MEM_ALLOC);
  EXPECT_EQ(type_of(nodes_of(graph).back()), CU_GRAPH_NODE_TYPE_MEM_FREE);
  CUgraphExec exec = instantiate(graph);
  EXPECT_EQ(run(exec), 7U);
  EXPECT_EQ(run(exec), 7U);
  CUgraph clone = nullptr;
  EXPECT_NE(cuGraphClone(&clone, graph), CUDA_SUCCESS);
}

TEST_F(Capture, AnAllocationThatOutlivesALaunchMustBeFreedBeforeTheNext) {
  CUdeviceptr address = 0;
  CUgraphExec exec = instantiate(capture([&] {
    OK(cuMemAllocAsync(&address, 64, stream));
    OK(launch(store, address, 7));
  }));
  OK(cuGraphLaunch(exec, stream));
  EXPECT_EQ(read(address), 7U);
  EXPECT_EQ(cuGraphLaunch(exec, stream), CUDA_ERROR_INVALID_VALUE);
  OK(cuMemFreeAsync(address, stream));
  OK(cuGraphLaunch(exec, stream));
  OK(cuMemFreeAsync(address, stream));
}

}  // namespace
}  // namespace medusa::testing
