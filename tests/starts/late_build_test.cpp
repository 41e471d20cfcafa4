// Graphs are built after their stage has restored. Memory is reserved for that, and a graph that still cannot
// be built is launched node by node.

#include <array>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

constexpr int graph_count = 60;

void stage_of_many_graphs(program& engine, CUdeviceptr out) {
  engine.stage("graphs", [&] {
    CUgraph graph = engine.capture([&] {
      for (unsigned node = 0; node < 100; ++node) engine.mix(out, out, node);
    });
    for (int number = 0; number < graph_count; ++number) engine.put(std::to_string(number), graph);
  });
}

std::size_t free_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  MUST(cuMemGetInfo(&free, &total));
  return free;
}

bool allocate(const program& engine, std::size_t bytes) {
  CUdeviceptr address = 0;
  if (engine.is("pool")) return cuMemAllocAsync(&address, bytes, engine.stream) == CUDA_SUCCESS;
  return cuMemAlloc(&address, bytes) == CUDA_SUCCESS;
}

TEST(late_build, the_program_may_take_all_the_memory_and_gets_as_much_as_in_a_normal_start) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1, two_mebibytes);
    stage_of_many_graphs(engine, out);
    std::size_t taken = 0;
    for (std::size_t bytes = 64 << 20; !engine.is("") && bytes >= 512;) {
      if (allocate(engine, bytes)) {
        taken += bytes;
      } else {
        bytes /= 2;
      }
    }
    engine.print(std::to_string(taken));
    for (int number = graph_count; number-- > 0;) engine.exec(std::to_string(number));
    engine.run_undescribed("0");
    engine.show(out);
  });
  starts.changes["MEDUSA_EMULATOR_MEMORY"] = "128M";
  starts.options = {"--no-check"};
  starts.expect_captured();
  starts.options.clear();
  for (const char* variant : {"plain", "pool"}) starts.expect_stages("restored", variant);
}

// The emulator's count is what any other user of the GPU would find, whether or not Medusa sees its calls.
TEST(late_build, the_graphs_memory_is_held_from_their_stage_on_and_counted_once) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1, two_mebibytes);
    const std::size_t needed = graph_count * 100 * 3072;
    const std::size_t before = live_count("bytes");
    const std::size_t free_before = free_memory();
    stage_of_many_graphs(engine, out);
    MUST_HOLD(live_count("bytes") >= before + needed);
    // The graph that is being built counts twice for a moment.
    const std::size_t taken = free_before - free_memory();
    MUST_HOLD(taken >= needed && taken <= needed + needed / graph_count);
    for (int number = 0; number < graph_count; ++number) engine.exec(std::to_string(number));
    engine.print(std::to_string(live_count("bytes") - before) + ' ' + std::to_string(free_memory()));
  });
  starts.options = {"--no-check"};
  starts.expect_captured();
  starts.options.clear();
  starts.expect_stages("restored");
}

// Launches what this start made, or else asks Medusa to launch what it restored.
void launch(program& engine, bool is_restored, const char* key, CUstream stream) {
  CUgraphExec exec = nullptr;
  if (engine.is("refused") && is_restored) MUST_HOLD(medusa_get_graph(key, &exec) == MEDUSA_FAILED);
  MUST(is_restored ? medusa_launch_graph(key, stream)
                   : static_cast<medusa_status>(cuGraphLaunch(engine.exec(key), stream)));
  MUST(cuStreamSynchronize(stream));
}

void expect_the_same_with_and_without_a_build(scenario& starts) {
  starts.expect_captured();
  EXPECT_THAT(starts.expect_stages("restored").err, Not(HasSubstr("cannot be built")));
  const start expected = starts.normal();
  starts.changes["MEDUSA_EMULATOR_MISBEHAVE"] = "no-memory";
  const start actual = starts.restore("refused");
  EXPECT_EQ(actual.status, 0) << actual;
  EXPECT_EQ(actual.results, expected.results);
  EXPECT_THAT(actual.err,
              ::testing::ContainsRegex("graph \"graph\" cannot be built: .*OUT_OF_MEMORY.*one by one"));
}

void copies_and_fills(program& engine, CUdeviceptr from, CUdeviceptr to) {
  MUST(cuMemsetD8Async(from + 3, 7, 5, engine.stream));
  MUST(cuMemsetD16Async(from + 16, 0x0102, 3, engine.stream));
  MUST(cuMemsetD32Async(from + 32, 0x03040506, 2, engine.stream));
  MUST(cuMemsetD2D8Async(from + 128, 32, 9, 5, 2, engine.stream));
  MUST(cuMemsetD2D16Async(from + 192, 32, 0x1234, 3, 2, engine.stream));
  MUST(cuMemsetD2D32Async(from + 256, 32, 0x12345678, 3, 2, engine.stream));
  MUST(cuMemcpyDtoDAsync(to, from, 100, engine.stream));
  for (const std::size_t rows : {1, 3}) {
    const CUDA_MEMCPY2D copy{.srcXInBytes = 4,
                             .srcY = 4,
                             .srcMemoryType = CU_MEMORYTYPE_DEVICE,
                             .srcDevice = from,
                             .srcPitch = 32,
                             .dstXInBytes = 8,
                             .dstY = 2 + rows,
                             .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                             .dstDevice = to,
                             .dstPitch = 64,
                             .WidthInBytes = 20,
                             .Height = rows};
    MUST(cuMemcpy2DAsync(&copy, engine.stream));
  }
}

TEST(late_build, every_kind_of_node_runs_without_a_build) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr from = engine.buffer(1, 1024);
    const CUdeviceptr to = engine.buffer(100, 512);
    CUevent begun = nullptr;
    CUevent done = nullptr;
    for (CUevent* event : {&begun, &done}) MUST(cuEventCreate(event, CU_EVENT_DEFAULT));
    MUST(medusa_bind_event("done", done));
    const bool is_restored = engine.stage("graphs", [&] {
      CUgraph graph = engine.capture([&] {
        engine.mix(from, engine.global("device_words"));
        copies_and_fills(engine, from, to);
        MUST(cuEventRecordWithFlags(done, engine.stream, CU_EVENT_RECORD_EXTERNAL));
        MUST(cuStreamWaitEvent(engine.stream, done, CU_EVENT_WAIT_EXTERNAL));
        engine.mix(to, from, 2);
      });
      // The newest nodes come first, so the order of creation would give another result.
      CUgraphNode first = nullptr;
      CUgraphNode empty = nullptr;
      CUgraphNode child = nullptr;
      std::size_t count = 1;
      MUST(cuGraphGetRootNodes(graph, &first, &count));
      MUST(cuGraphAddChildGraphNode(&child, graph, nullptr, 0,
                                    engine.capture([&] { engine.mix(from, to, 3); })));
      MUST(cuGraphAddEmptyNode(&empty, graph, &child, 1));
      MUST(cuGraphAddDependencies(graph, &empty, &first, nullptr, 1));
      engine.put("graph", graph);
    });
    MUST(medusa_ready());
    MUST(cuEventRecord(begun, engine.stream));
    for (CUstream stream : {engine.stream, CUstream()}) launch(engine, is_restored, "graph", stream);
    float milliseconds = 0;
    MUST(cuEventElapsedTime(&milliseconds, begun, done));  // it fails unless the graph recorded the event
    engine.show(from, 1024);
    engine.show(to, 512);
    MUST_HOLD(medusa_launch_graph("unknown", engine.stream) == MEDUSA_NOT_FOUND);
  });
  expect_the_same_with_and_without_a_build(starts);
}

TEST(late_build, nodes_on_another_gpu_keep_their_place_in_the_order) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    program second("");
    engine.start();
    const CUdeviceptr here = engine.buffer(1);
    second.start(starts_fatbin, 1);
    const CUdeviceptr there = second.buffer(100);
    CUfunction mix_there = second.function("mix");
    MUST(cuCtxEnablePeerAccess(engine.context, 0));
    MUST(cuCtxSetCurrent(engine.context));
    const bool is_restored = engine.stage("graphs", [&] {
      CUgraph graph = engine.capture([&] { engine.mix(here, here); });
      std::array<CUgraphNode, 3> nodes{};
      std::size_t count = 1;
      MUST(cuGraphGetNodes(graph, nodes.data(), &count));
      std::array<CUdeviceptr, 3> values{there, here, 4};
      std::array<void*, 3> arguments{values.data(), &values[1], &values[2]};
      const CUDA_KERNEL_NODE_PARAMS mix{mix_there, 1, 1, 1, words, 1, 1, 0, arguments.data()};
      MUST(cuCtxSetCurrent(second.context));
      MUST(cuGraphAddKernelNode(&nodes[1], graph, nodes.data(), 1, &mix));
      MUST(cuCtxSetCurrent(engine.context));
      const CUDA_MEMSET_NODE_PARAMS fill{here, 0, 6, 4, 8, 1};
      MUST(cuGraphAddMemsetNode(&nodes[2], graph, &nodes[1], 1, &fill, engine.context));
      engine.put("graph", graph);
    });
    for (int again = 0; again < 3; ++again) launch(engine, is_restored, "graph", engine.stream);
    engine.show(here);
    engine.show(there);
  });
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  expect_the_same_with_and_without_a_build(starts);
}

TEST(late_build, copies_between_gpus_need_no_peer_access) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    program second("");
    second.start(nullptr, 1);
    const CUdeviceptr there = second.buffer(100);
    engine.start();
    const CUdeviceptr here = engine.buffer(1);
    const bool is_restored = engine.stage("graphs", [&] {
      engine.put("graph", [&] {
        MUST(cuMemcpyDtoDAsync(here, there, buffer_bytes / 2, engine.stream));
        engine.mix(here, here);
        const CUDA_MEMCPY2D rows{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                 .srcDevice = here,
                                 .srcPitch = 16,
                                 .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                 .dstDevice = there,
                                 .dstPitch = 8,
                                 .WidthInBytes = 4,
                                 .Height = 3};
        MUST(cuMemcpy2DAsync(&rows, engine.stream));
      });
    });
    for (int again = 0; again < 3; ++again) launch(engine, is_restored, "graph", engine.stream);
    engine.show(here);
    engine.show(there);
  });
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  expect_the_same_with_and_without_a_build(starts);
}

}  // namespace
}  // namespace medusa::testing
