// Copies, fills and frees succeed and fail under Medusa as they do without it. Each script prints the status
// of its calls and the bytes that they leave, and the scenario compares those with a normal start's.

#include <unistd.h>

#include <array>
#include <atomic>

#include "tests/starts/sharing.hpp"
#include "tests/starts/unstaged.hpp"

namespace medusa::testing {
namespace {

CUDA_MEMCPY3D box(CUdeviceptr to, CUdeviceptr from, std::size_t width, std::size_t height = 1) {
  return {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
          .srcDevice = from,
          .srcPitch = width,
          .srcHeight = height,
          .dstMemoryType = CU_MEMORYTYPE_DEVICE,
          .dstDevice = to,
          .dstPitch = width,
          .dstHeight = height,
          .WidthInBytes = width,
          .Height = height,
          .Depth = 1};
}

CUDA_MEMCPY2D rows(CUdeviceptr to, CUdeviceptr from, std::size_t width, std::size_t height) {
  return {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
          .srcDevice = from,
          .srcPitch = width,
          .dstMemoryType = CU_MEMORYTYPE_DEVICE,
          .dstDevice = to,
          .dstPitch = width,
          .WidthInBytes = width,
          .Height = height};
}

CUgraph empty_graph() {
  CUgraph graph = nullptr;
  MUST(cuGraphCreate(&graph, 0));
  return graph;
}

// Every kind of call on `bytes` bytes of `target`, which must all return `expected`.
void try_every_transfer(program& engine, CUdeviceptr target, CUdeviceptr large, std::size_t bytes,
                        CUresult expected) {
  const auto expect = [&](CUresult status, int line = __builtin_LINE()) {
    must(status == expected ? 0 : 1000 + status, "the expected status", __FILE__, line);
    MUST(cuCtxSynchronize());  // the calls use two streams
  };
  std::vector<char> host(bytes, 3);
  CUstream stream = engine.stream;
  expect(cuMemcpyHtoD(target, host.data(), bytes));
  expect(cuMemcpyHtoDAsync(target, host.data(), bytes, stream));
  expect(cuMemcpyDtoH(host.data(), target, bytes));
  expect(cuMemcpyDtoD(target, large, bytes));
  expect(cuMemcpyAsync(large, target, bytes, stream));
  expect(cuMemcpyPeer(target, engine.context, large, engine.context, bytes));
  expect(cuMemsetD8(target, 1, bytes));
  expect(cuMemsetD32Async(target, 1, bytes / 4, stream));
  expect(cuMemsetD2D16(target, bytes / 2, 1, bytes / 4, 2));
  expect(cuStreamWriteValue32(stream, target + bytes - 4, 1, 0));
  const CUDA_MEMCPY2D plane = rows(target, large, bytes / 4, 4);
  expect(cuMemcpy2DAsync(&plane, stream));
  CUDA_MEMCPY3D last_slice = box(target, large, 4);
  last_slice.dstZ = bytes / 4 - 1;
  expect(cuMemcpy3D(&last_slice));

  CUgraph graph = empty_graph();
  std::array<CUgraphNode, 3> nodes{};
  const CUDA_MEMCPY3D small_copy = box(large, large + 8, 4);
  const CUDA_MEMSET_NODE_PARAMS small_fill{large, 0, 1, 4, 1, 1};
  MUST(cuGraphAddMemcpyNode(nodes.data(), graph, nullptr, 0, &small_copy, engine.context));
  MUST(cuGraphAddMemsetNode(&nodes[1], graph, nullptr, 0, &small_fill, engine.context));
  CUgraphExec exec = instantiate(graph);
  const CUDA_MEMCPY3D copy = box(target, large, bytes);
  const CUDA_MEMSET_NODE_PARAMS fill{target, 0, 1, 4, bytes / 4, 1};
  CUgraphNodeParams any{.type = CU_GRAPH_NODE_TYPE_MEMSET};
  any.memset = {target, 0, 1, 4, bytes / 4, 1, engine.context};
  expect(cuGraphExecMemcpyNodeSetParams(exec, nodes[0], &copy, engine.context));
  expect(cuGraphExecMemsetNodeSetParams(exec, nodes[1], &fill, engine.context));
  expect(cuGraphExecNodeSetParams(exec, nodes[1], &any));
  expect(cuGraphMemcpyNodeSetParams(nodes[0], &copy));
  expect(cuGraphMemsetNodeSetParams(nodes[1], &fill));
  expect(cuGraphNodeSetParams(nodes[1], &any));
  expect(cuGraphAddMemcpyNode(&nodes[2], graph, nullptr, 0, &copy, engine.context));
  expect(cuGraphAddMemsetNode(&nodes[2], graph, nullptr, 0, &fill, engine.context));
  expect(cuGraphAddNode(&nodes[2], graph, nullptr, nullptr, 0, &any));
}

TEST(transfers, that_leave_their_buffer_are_refused) {
  ONLY_ON_EMULATOR();  // a real driver may place small buffers side by side too
  scenario([](program& engine) {
    engine.start();
    MUST(medusa_set_config("stages", "follow"));
    const CUdeviceptr target = engine.buffer(1, 400);
    const CUdeviceptr neighbour = engine.buffer(70, 512);
    const CUdeviceptr freed = engine.buffer(1, 512);
    const CUdeviceptr large = engine.buffer(1, 4096);
    MUST(cuMemFree(freed));
    try_every_transfer(engine, target, large, 400, CUDA_SUCCESS);
    try_every_transfer(engine, target, large, 416, CUDA_ERROR_INVALID_VALUE);
    MUST_HOLD(cuMemsetD8(target, 0, 1024) == CUDA_ERROR_INVALID_VALUE);
    MUST_HOLD(cuMemsetD8(freed, 0, 4) == CUDA_ERROR_INVALID_VALUE);
    MUST(cuMemsetD8(target + 400, 0, 0));
    void* pinned = nullptr;
    MUST(cuMemAllocHost(&pinned, 100));
    MUST(cuMemcpyDtoH(pinned, large, 100));
    engine.print(std::to_string(cuMemcpyDtoH(pinned, large, 200)));
    add_plain_stage(engine);
    try_every_transfer(engine, target, large, 416, CUDA_ERROR_INVALID_VALUE);
    engine.show(neighbour);
  }).expect_restored();
}

// Copies from `far` to fresh buffers of the current GPU in every way, with no peer access.
void copy_in_every_way(program& engine, CUdeviceptr far) {
  const auto check = [&](const std::function<void(CUdeviceptr)>& copy) {
    const CUdeviceptr near = engine.buffer(1, two_mebibytes);  // a granule of its own, with no earlier access
    copy(near);
    MUST(cuCtxSynchronize());
    engine.show(near);
  };
  check([&](CUdeviceptr near) { MUST(cuMemcpyDtoD(near, far, 0)); });
  check([&](CUdeviceptr near) { MUST(cuMemcpyDtoD(near, far, buffer_bytes)); });
  check([&](CUdeviceptr near) { MUST(cuMemcpyAsync(near, far, buffer_bytes, engine.stream)); });
  check([&](CUdeviceptr near) {
    const CUDA_MEMCPY2D plane = rows(near, far, buffer_bytes / 4, 3);
    MUST(cuMemcpy2D(&plane));
  });
  check([&](CUdeviceptr near) {
    const CUDA_MEMCPY3D copy = box(near, far, buffer_bytes / 4, 2);
    MUST(cuMemcpy3DAsync(&copy, engine.stream));
  });
  check([&](CUdeviceptr near) {
    CUgraph graph = engine.capture([&] { MUST(cuMemcpyDtoDAsync(near, far, buffer_bytes, engine.stream)); });
    MUST(cuGraphLaunch(instantiate(graph), engine.stream));
  });
}

TEST(transfers, between_gpus_need_no_peer_access) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    program second("");
    second.start(nullptr, 1);
    MUST(medusa_set_config("stages", "follow"));
    const CUdeviceptr far = second.buffer(70, two_mebibytes);
    const CUdeviceptr other = second.buffer(90, two_mebibytes);
    engine.start();
    copy_in_every_way(engine, far);

    // The program's own mapping, which only its own GPU may use.
    const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                         .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr mapped = 0;
    MUST(cuMemAddressReserve(&mapped, two_mebibytes, 0, 0, 0));
    MUST(cuMemCreate(&handle, two_mebibytes, &properties, 0));
    MUST(cuMemMap(mapped, two_mebibytes, 0, handle, 0));
    MUST(cuMemSetAccess(mapped, two_mebibytes, &access, 1));
    // Freeing the source waits for a copy that the other GPU has yet to make.
    MUST(cuLaunchHostFunc(engine.stream, [](void*) { usleep(50'000); }, nullptr));
    MUST(cuMemcpyDtoDAsync(mapped, other, buffer_bytes, engine.stream));
    MUST(cuMemFree(other));
    engine.show(mapped);
    add_plain_stage(engine);
  });
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  starts.expect_restored();
}

TEST(transfers, of_another_processs_buffer_reach_any_gpu) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    program second = start_two_ranks_on_two_gpus(engine);
    CUipcMemHandle handle{};
    MUST(cuIpcGetMemHandle(&handle, engine.buffer(100 + engine.rank, two_mebibytes)));
    engine.gather(&handle, sizeof handle)
        .copy(handle.reserved, sizeof handle, (1 - engine.rank) * sizeof handle);
    // Rank 0 opens the buffer on the GPU where it lies, and rank 1 on the other.
    program& opener = engine.rank == 0 ? engine : second;
    program& user = engine.rank == 0 ? second : engine;
    user.rank = engine.rank;
    CUdeviceptr opened = 0;
    MUST(cuCtxSetCurrent(opener.context));
    MUST(cuIpcOpenMemHandle(&opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    MUST(cuCtxSetCurrent(user.context));
    if (engine.is("kernel")) {
      MUST(cuCtxEnablePeerAccess(opener.context, 0));
      unsigned flags = 0;
      MUST(cuPointerGetAttribute(&flags, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, opened));
      engine.print(std::to_string(flags));
    } else {
      copy_in_every_way(user, opened);
    }
    MUST_HOLD(cuMemsetD8(opened, 0, two_mebibytes + 1) == CUDA_ERROR_INVALID_VALUE);
    MUST(cuCtxSetCurrent(engine.context));
    add_plain_stage(engine);
    meet(engine);
  });
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  for (const char* variant : {"copies", "kernel"}) {
    starts.expect_captured(variant);
    starts.expect_stages("restored | restored", variant);
  }
}

// Holds a stream up until `open` is called.
class gate {
 public:
  explicit gate(CUstream stream) {
    const auto wait = [](void* is_open) {
      for (int waited = 0; !*static_cast<std::atomic<bool>*>(is_open); ++waited) {
        MUST_HOLD(waited < 20'000);  // the program hangs
        usleep(1000);
      }
    };
    MUST(cuLaunchHostFunc(stream, wait, &is_open_));
  }
  void open() {
    is_open_ = true;
    MUST(cuCtxSynchronize());
  }

 private:
  std::atomic<bool> is_open_ = false;
};

// Frees a buffer behind a kernel that reads it, while the stream waits for this thread.
void free_behind_a_kernel(program& engine, CUdeviceptr out, CUdeviceptr in, std::size_t bytes) {
  gate held(engine.stream);
  engine.mix(out, in);
  MUST(cuMemFreeAsync(in, engine.stream));
  MUST_HOLD(cuMemFreeAsync(in, engine.stream) == CUDA_ERROR_INVALID_VALUE);
  CUdeviceptr next = 0;
  MUST(cuMemAlloc(&next, bytes));
  MUST_HOLD(next != in);
  held.open();
  MUST(cuMemFree(next));
}

TEST(frees, in_stream_order_do_not_wait_and_keep_the_memory_until_its_turn) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr placed = engine.buffer(40, 2 * two_mebibytes);
    std::size_t before = 0;
    std::size_t after = 0;
    MUST(cuMemGetInfo(&before, nullptr));
    const CUdeviceptr early = engine.buffer(20, 3 * two_mebibytes);
    free_behind_a_kernel(engine, out, early, 3 * two_mebibytes);
    MUST(cuMemGetInfo(&after, nullptr));
    MUST_HOLD(after == before && cuMemsetD8(early, 0, 1) == CUDA_ERROR_INVALID_VALUE);
    engine.stage("frees", [&] {
      const CUdeviceptr own = engine.buffer(5, 1000);
      free_behind_a_kernel(engine, own, engine.buffer(30, 2000), 2000);
      engine.put_address("own", own);
    });
    free_behind_a_kernel(engine, out, placed, 2 * two_mebibytes);
    add_plain_stage(engine);
    engine.show(engine.address("own"));
    engine.show(out);
  });
  starts.expect_captured();
  starts.expect_stages("restored,restored");
}

TEST(frees, in_stream_order_end_with_their_context) {
  ONLY_ON_EMULATOR();
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr buffer = engine.buffer(1, two_mebibytes);
    add_plain_stage(engine);
    gate held(engine.stream);
    MUST(cuMemFreeAsync(buffer, engine.stream));
    held.open();
    MUST(cuDevicePrimaryCtxReset(0));
    engine.print(std::to_string(live_count("bytes")));
    engine.start();
    engine.show(engine.buffer(9));
  }).expect_restored();
}

// Two GPUs with peer access. The graph's one node runs in GPU 1's context, and writes to GPU 0, whose context
// is current. An update has to name the node's context.
struct node_elsewhere {
  explicit node_elsewhere(program& engine) : engine(engine) {
    second.start(nullptr, 1);
    from = second.buffer(70);
    engine.start();
    to = engine.buffer(1);
    MUST(cuCtxEnablePeerAccess(second.context, 0));
    MUST(cuCtxSetCurrent(second.context));
    MUST(cuCtxEnablePeerAccess(engine.context, 0));
    MUST(cuCtxSetCurrent(engine.context));
  }

  CUgraph make(std::size_t count) {
    if (engine.is("captured"))
      return second.capture([&] { MUST(cuMemcpyAsync(to, from, count * 4, second.stream)); });
    CUgraph graph = empty_graph();
    CUgraphNode node = nullptr;
    const CUDA_MEMCPY3D copy = box(to, from, count * 4);
    const CUDA_MEMSET_NODE_PARAMS fill{to, 0, 9, 4, count, 1};
    MUST(engine.is("fill") ? cuGraphAddMemsetNode(&node, graph, nullptr, 0, &fill, second.context)
                           : cuGraphAddMemcpyNode(&node, graph, nullptr, 0, &copy, second.context));
    if (engine.is("cloned")) MUST(cuGraphClone(&graph, graph));
    return graph;
  }

  void update_and_run(CUgraphExec exec) {
    CUgraphExecUpdateResultInfo result{};
    MUST(cuGraphExecUpdate(exec, make(5), &result));
    run_and_show(engine, exec, to);
  }

  program& engine;
  program second{""};
  CUdeviceptr from = 0;
  CUdeviceptr to = 0;
};

TEST(node_contexts, are_those_of_the_program_in_a_restored_graph) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    node_elsewhere graphs(engine);
    CUgraph graph = nullptr;
    if (engine.stage("graphs", [&] { engine.put("graph", graph = graphs.make(2)); }))
      MUST(medusa_copy_graph("graph", &graph));
    graphs.update_and_run(instantiate(graph));
  });
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  for (const char* variant : {"added", "fill", "captured", "cloned"}) starts.expect_restored(variant);
}

// The capture's graph differs from the later ones only in the context of its node, which no getter tells.
TEST(node_contexts, keep_a_program_from_getting_a_prepared_graph_with_another) {
  ONLY_ON_EMULATOR();
  unstaged_scenario starts([](program& engine) {
    node_elsewhere graphs(engine);
    if (engine.is("here")) graphs.second.context = engine.context;
    await(1);
    graphs.update_and_run(instantiate(graphs.make(2)));
  });
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  starts.expect_captured("here");
  starts.expect_stages("restored", "here");
  for (const char* variant : {"added", "cloned"}) starts.expect_stages("always_runs", variant);
}

}  // namespace
}  // namespace medusa::testing
