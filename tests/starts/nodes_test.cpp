// Every other kind of node, and the kinds that make a stage always run.

#include <array>
#include <thread>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

CUevent make_event(unsigned flags = CU_EVENT_DISABLE_TIMING) {
  CUevent event = nullptr;
  MUST(cuEventCreate(&event, flags));
  return event;
}

CUgraph make_graph() {
  CUgraph graph = nullptr;
  MUST(cuGraphCreate(&graph, 0));
  return graph;
}

CUgraph wrapped(CUgraph child) {
  CUgraph graph = make_graph();
  CUgraphNode empty = nullptr;
  CUgraphNode node = nullptr;
  MUST(cuGraphAddEmptyNode(&empty, graph, nullptr, 0));
  MUST(cuGraphAddChildGraphNode(&node, graph, &empty, 1, child));
  return graph;
}

TEST(nodes, forks_and_joins) {
  scenario([](program& engine) {
    engine.start();
    const std::array buffers{engine.buffer(1), engine.buffer(100), engine.buffer(200)};
    engine.stage("graphs", [&] {
      CUstream other = nullptr;
      MUST(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
      CUevent event = make_event();
      const auto switch_streams = [&] {
        MUST(cuEventRecord(event, engine.stream));
        std::swap(engine.stream, other);
        MUST(cuStreamWaitEvent(engine.stream, event, 0));
      };
      engine.put("graph", [&] {
        engine.mix(buffers[0], buffers[1]);
        switch_streams();
        engine.mix(buffers[1], buffers[0]);
        std::swap(engine.stream, other);
        engine.mix(buffers[2], buffers[0]);
        std::swap(engine.stream, other);
        switch_streams();
        engine.mix(buffers[2], buffers[1]);
      });
      engine.put("nothing", make_graph());
    });
    engine.run("graph");
    engine.run("nothing");
    engine.show(buffers[2]);
  }).expect_restored();
}

TEST(nodes, copies_and_fills_in_two_and_three_dimensions) {
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr from = engine.buffer(1, 2048);
    CUdeviceptr to = 0;
    std::size_t pitch = 0;
    MUST(cuMemAllocPitch(&to, &pitch, 100, 8, 4));
    MUST(cuMemsetD8Async(to, 0, pitch * 8, engine.stream));
    engine.stage("graphs", [&] {
      engine.put("graph", [&] {
        MUST(cuMemsetD2D16Async(from + 128, 64, 0x1234, 9, 20, engine.stream));
        MUST(cuMemsetD8Async(from + 3, 7, 5, engine.stream));
        const CUDA_MEMCPY2D flat{.srcXInBytes = 4,
                                 .srcY = 1,
                                 .srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                 .srcDevice = from,
                                 .srcPitch = 32,
                                 .dstXInBytes = 8,
                                 .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                 .dstDevice = to,
                                 .dstPitch = pitch,
                                 .WidthInBytes = 20,
                                 .Height = 3};
        MUST(cuMemcpy2DAsync(&flat, engine.stream));
        const CUDA_MEMCPY3D box{.srcZ = 1,
                                .srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                .srcDevice = from,
                                .srcPitch = 32,
                                .srcHeight = 3,
                                .dstXInBytes = 40,
                                .dstY = 1,
                                .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                .dstDevice = to,
                                .dstPitch = pitch,
                                .dstHeight = 4,
                                .WidthInBytes = 16,
                                .Height = 2,
                                .Depth = 2};
        MUST(cuMemcpy3DAsync(&box, engine.stream));
      });
    });
    engine.run("graph");
    engine.show(to, pitch * 8);
  }).expect_restored();
}

TEST(nodes, pinned_and_mapped_host_memory) {
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    void* input = nullptr;
    MUST(cuMemAllocHost(&input, buffer_bytes));
    MUST(medusa_mark_scratch(as_address(input), buffer_bytes));
    engine.stage("graphs", [&] {
      void* mapped = nullptr;
      CUdeviceptr on_device = 0;
      MUST(cuMemHostAlloc(&mapped, 2 * buffer_bytes, CU_MEMHOSTALLOC_DEVICEMAP));
      MUST(cuMemHostGetDevicePointer(&on_device, mapped, 0));
      std::memset(mapped, 3, 2 * buffer_bytes);
      engine.put_address("mapped", as_address(mapped));
      engine.put("graph", [&] {
        MUST(cuMemcpyHtoDAsync(out, input, buffer_bytes, engine.stream));
        engine.mix(out, on_device);
        MUST(cuMemcpyDtoHAsync(static_cast<unsigned*>(mapped) + words, out, buffer_bytes, engine.stream));
      });
    });
    std::memset(input, 9, buffer_bytes);
    engine.run("graph");
    engine.print(std::to_string(as_pointer(engine.address("mapped"))[words + 1]));
    MUST(cuMemFreeHost(as_pointer(engine.address("mapped"))));
  }).expect_restored();
}

TEST(nodes, child_graphs) {
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] {
      for (const unsigned addend : {1, 2}) {
        engine.put(std::to_string(addend), wrapped(wrapped(engine.capture([&] {
                     engine.mix(out, engine.global("device_words"), addend);
                   }))));
      }
    });
    engine.run("1");
    engine.run("2");
    engine.show(out);
  }).expect_restored();
}

TEST(nodes, events) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    CUevent begun = make_event(CU_EVENT_DEFAULT);
    CUevent done = make_event(CU_EVENT_DEFAULT);
    if (!engine.is("unbound")) MUST(medusa_bind_event("done", done));
    engine.stage("graphs", [&] {
      CUevent own = make_event();
      engine.put("first", [&] {
        engine.mix(out, out);
        MUST(cuEventRecordWithFlags(own, engine.stream, CU_EVENT_RECORD_EXTERNAL));
      });
      engine.put("second", [&] {
        MUST(cuStreamWaitEvent(engine.stream, own, CU_EVENT_WAIT_EXTERNAL));
        engine.mix(out, out, 2);
        MUST(cuEventRecordWithFlags(done, engine.stream, CU_EVENT_RECORD_EXTERNAL));
      });
    });
    MUST(cuEventRecord(begun, engine.stream));
    engine.run("first");
    engine.run("second");
    float milliseconds = 0;
    MUST(cuEventElapsedTime(&milliseconds, begun, done));  // fails unless the graph recorded this very event
    engine.show(out);
    MUST(cuEventDestroy(done));
    CUgraphExec exec = nullptr;
    MUST_HOLD(medusa_get_graph("second", &exec) == MEDUSA_NOT_FOUND);
  });
  starts.expect_restored();
  starts.expect_miss("event_unbound", "\"done\"", "unbound");
}

TEST(nodes, stream_ordered_allocations) {
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] {
      engine.put("graph", [&] {
        for (unsigned i = 0; i < 3; ++i) {
          CUdeviceptr workspace = 0;
          MUST(cuMemAllocAsync(&workspace, two_mebibytes, engine.stream));
          engine.launch("store", workspace, i);
          engine.mix(out, workspace);
          MUST(cuMemFreeAsync(workspace, engine.stream));
        }
      });
      CUdeviceptr result = 0;
      engine.put("leaves one", [&] {
        MUST(cuMemAllocAsync(&result, buffer_bytes, engine.stream));
        MUST(cuMemcpyDtoDAsync(result, out, buffer_bytes, engine.stream));
      });
      engine.put_address("result", result);
    });
    for (int i = 0; i < 2; ++i) {
      engine.run_undescribed("graph");
      engine.run_undescribed("leaves one");
      engine.show(engine.address("result"));
      MUST(cuMemFree(engine.address("result")));
    }
  }).expect_restored();
}

TEST(nodes, capture_warns_when_graphs_own_much_memory) {
  scenario starts([](program& engine) {
    engine.start();
    engine.stage("graphs", [&] {
      CUgraph graph = engine.capture([&] {
        CUdeviceptr workspace = 0;
        MUST(cuMemAllocAsync(&workspace, 150 * two_mebibytes, engine.stream));
        engine.launch("store", workspace, 1);
        MUST(cuMemFreeAsync(workspace, engine.stream));
      });
      if (engine.is("saved")) engine.put("graph", graph);
    });
  });
  EXPECT_THAT(starts.expect_captured("saved").err, HasSubstr("allocate 300.0 MiB with cuMemAllocAsync"));
  EXPECT_THAT(starts.expect_captured("thrown away").err, Not(HasSubstr("warning")));
}

CUgraph graph_that_cannot_be_saved(program& engine, CUdeviceptr out) {
  CUgraph graph = engine.capture([&] { engine.mix(out, out); });
  CUgraphNode node = nullptr;
  if (engine.is("callback") || engine.is("callback in a child")) {
    const CUDA_HOST_NODE_PARAMS callback{[](void*) {}, nullptr};
    MUST(cuGraphAddHostNode(&node, graph, nullptr, 0, &callback));
    return engine.is("callback") ? graph : wrapped(graph);
  }
  CUgraphNodeParams parameters{};
  if (engine.is("conditional")) {
    parameters.type = CU_GRAPH_NODE_TYPE_CONDITIONAL;
    MUST(cuGraphConditionalHandleCreate(&parameters.conditional.handle, graph, engine.context, 0,
                                        CU_GRAPH_COND_ASSIGN_DEFAULT));
    parameters.conditional.size = 1;
    parameters.conditional.ctx = engine.context;
  } else {
    parameters.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC;
    parameters.alloc.poolProps = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    parameters.alloc.bytesize = 1024;
  }
  MUST(cuGraphAddNode(&node, graph, nullptr, nullptr, 0, &parameters));
  return graph;
}

TEST(always_runs, with_a_node_that_cannot_be_saved) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("odd", [&] { engine.put("graph", graph_that_cannot_be_saved(engine, out)); });
    engine.run_undescribed("graph");
    engine.show(out);
    add_plain_stage(engine);
  });
  starts.expect_always_runs("node 1 of graph \"graph\" cannot be saved: it is a host callback", "callback");
  starts.expect_always_runs("node 1 of the child graph in node 1 of graph \"graph\"", "callback in a child");
  starts.expect_always_runs("it is a conditional node", "conditional");
  starts.expect_always_runs("it is an allocation node", "allocation");
}

TEST(always_runs, with_memory_that_the_driver_or_the_host_placed) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    alignas(4096) static std::array<unsigned, 1024> host{};
    CUdeviceptr odd = as_address(host.data());
    if (engine.is("pool")) {
      MUST(cuMemAllocAsync(&odd, buffer_bytes, engine.stream));
    } else if (engine.is("registered")) {
      MUST(cuMemHostRegister(host.data(), sizeof host, CU_MEMHOSTREGISTER_DEVICEMAP));
    } else if (!engine.is("pageable")) {
      MUST(cuMemAllocManaged(&odd, buffer_bytes, CU_MEM_ATTACH_GLOBAL));
    }
    engine.fill(odd, 40);
    engine.stage("odd", [&] {
      if (engine.is("value")) engine.put_address("pointer", odd);
      if (engine.is("written")) engine.fill(odd, 60);
      if (engine.is("table")) MUST(cuMemcpyHtoD(engine.buffer(0), &odd, sizeof odd));
      engine.put("graph", [&] {
        if (engine.is("pageable")) MUST(cuMemcpyHtoDAsync(out, host.data(), buffer_bytes, engine.stream));
        engine.mix(out, engine.is("managed") || engine.is("pool") || engine.is("registered") ? odd : out);
      });
    });
    engine.run_undescribed("graph");
    engine.mix(out, engine.is("pageable") ? out : odd);
    engine.show(out);
    add_plain_stage(engine);
  });
  starts.expect_always_runs("node 0 (kernel \"mix\") of graph \"graph\" cannot be saved", "managed");
  starts.expect_always_runs("device memory that the driver placed", "pool");
  starts.expect_always_runs("host memory that the program registered", "registered");
  starts.expect_always_runs("pageable host memory", "pageable");
  starts.expect_always_runs("value \"pointer\" cannot be saved", "value");
  starts.expect_always_runs("in managed memory", "written");
  starts.expect_always_runs("what it leaves in the 128 bytes", "table");
}

TEST(always_runs, with_an_effect_that_cannot_be_repeated) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr spare = engine.buffer(1, 999);
    CUevent event = make_event();
    engine.stage("odd", [&] {
      CUdeviceptr in = out;
      if (engine.is("free")) MUST(cuMemFree(spare));
      if (engine.is("limit")) MUST(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 4096));
      if (engine.is("stream write")) MUST(cuStreamWriteValue32(engine.stream, out, 77, 0));
      if (engine.is("thread")) {
        std::thread([&] {
          MUST(cuCtxSetCurrent(engine.context));
          in = engine.buffer(30, 555);
        }).join();
      }
      engine.put("graph", [&] {
        engine.mix(out, in);
        if (engine.is("event")) MUST(cuEventRecordWithFlags(event, engine.stream, CU_EVENT_RECORD_EXTERNAL));
        if (engine.is("stream write node")) MUST(cuStreamWriteValue32(engine.stream, out, 77, 0));
      });
    });
    engine.run_undescribed("graph");
    engine.show(out);
    add_plain_stage(engine);
  });
  starts.expect_always_runs("it frees the buffer of 999 bytes", "free");
  starts.expect_always_runs("it calls cuCtxSetLimit", "limit");
  starts.expect_always_runs("it calls cuStreamWriteValue32", "stream write");
  starts.expect_always_runs("it calls cuStreamWriteValue32", "stream write node");
  starts.expect_always_runs("which another thread allocated during the stage", "thread");
  starts.expect_always_runs("medusa_bind_event", "event");
}

}  // namespace
}  // namespace medusa::testing
