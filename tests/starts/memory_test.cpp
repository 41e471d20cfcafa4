// What a stage leaves in memory comes back, and Medusa's memory behaves as the driver's does.

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <thread>

#include "tests/starts/scenario.hpp"
#include "tests/support/sanitizers.hpp"

namespace medusa::testing {
namespace {

void map_at(CUdeviceptr address, CUdevice device = 0) {
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  MUST(cuMemCreate(&handle, two_mebibytes, &properties, 0));
  MUST(cuMemMap(address, two_mebibytes, 0, handle, 0));
  MUST(cuMemRelease(handle));
  MUST(cuMemSetAccess(address, two_mebibytes, &access, 1));
  MUST(cuMemsetD8(address, 0, two_mebibytes));
  MUST(cuCtxSynchronize());
}

CUdeviceptr reserve(std::size_t bytes) {
  CUdeviceptr address = 0;
  MUST(cuMemAddressReserve(&address, bytes, 0, 0, 0));
  return address;
}

TEST(memory, that_a_stage_made_comes_back_with_its_contents_and_can_be_freed) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] {
      MUST(cuMemFree(engine.buffer(0, 3 * two_mebibytes)));
      const CUdeviceptr small = engine.buffer(10);
      const CUdeviceptr large = engine.buffer(20, 10 * two_mebibytes + 12);
      const CUdeviceptr scratch = engine.buffer(30, 20 * two_mebibytes);
      MUST(medusa_mark_scratch(scratch, 20 * two_mebibytes));
      engine.launch("store", large + 9 * two_mebibytes, 77);
      engine.put_address("small", small);
      engine.put_address("large", large);
      engine.put("graph", [&] {
        engine.launch("store", scratch, 5);
        for (const CUdeviceptr in : {small, large, large + 9 * two_mebibytes, scratch}) engine.mix(out, in);
      });
    });
    engine.run("graph");
    engine.show(out);
    for (const char* key : {"small", "large"}) MUST(cuMemFree(engine.address(key)));
    MUST_HOLD(cuMemFree(engine.address("large")) != CUDA_SUCCESS);
  });
  starts.expect_restored();
}

TEST(memory, copies_and_fills_into_earlier_buffers_are_made_again) {
  scenario starts([](program& engine) {
    engine.start();
    const unsigned first = engine.is("other contents") ? 7000 : 1;
    const CUdeviceptr source = engine.buffer(first);
    const CUdeviceptr target = engine.buffer(first + 500, 1024);
    engine.stage("writes", [&] {
      engine.fill(target + 256, 40);
      MUST(cuMemsetD2D32Async(target + 512, 64, 9, 3, 4, engine.stream));
      MUST(cuMemcpyDtoDAsync(target + 264, source, 32, engine.stream));
      MUST(cuMemcpyDtoDAsync(target + 800, target + 256, 8, engine.stream));
      const CUDA_MEMCPY2D rows{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                               .srcDevice = source,
                               .srcPitch = 32,
                               .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                               .dstDevice = target + 896,
                               .dstPitch = 16,
                               .WidthInBytes = 8,
                               .Height = 3};
      MUST(cuMemcpy2DAsync(&rows, engine.stream));
      MUST(cuMemsetD32Async(source, 3, 2, engine.stream));
      // This one is only captured, so it must not happen.
      engine.put("unused", [&] { MUST(cuMemsetD32Async(target, 8, 8, engine.stream)); });
    });
    engine.show(source);
    engine.show(target, 1024);
  });
  starts.expect_restored();
  starts.expect_stages("restored", "other contents");
}

TEST(memory, copies_of_earlier_buffers_follow_their_contents) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr source = engine.buffer(engine.is("other contents") ? 7000 : 0);
    const CUdeviceptr middle = engine.buffer(100, 1000);
    const CUdeviceptr last = engine.buffer(200, 2000);
    const CUdeviceptr global = engine.global("device_words");
    engine.stage("copies", [&] {
      const CUdeviceptr own = engine.buffer(300);
      for (const CUdeviceptr target : {own, global, middle})
        MUST(cuMemcpyDtoDAsync(target, source, buffer_bytes, engine.stream));
      MUST(cuMemsetD32Async(own, 0, 1, engine.stream));  // what the source holds at capture
      MUST(cuMemsetD32Async(own + 64, 5, 2, engine.stream));
      MUST(cuMemcpyDtoDAsync(last, middle, buffer_bytes, engine.stream));
      MUST(medusa_mark_scratch(middle, 1000));
      engine.put_address("own", own);
    });
    for (const CUdeviceptr one : {engine.address("own"), global, last}) engine.show(one);
  });
  starts.expect_restored();
  starts.expect_stages("restored", "other contents");
}

TEST(memory, work_from_before_a_stage_has_ended_after_it) {
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr weights = engine.buffer(0, 1000);
    CUstream loading = nullptr;
    MUST(cuStreamCreate(&loading, CU_STREAM_NON_BLOCKING));
    MUST(cuLaunchHostFunc(loading, [](void*) { usleep(200'000); }, nullptr));
    MUST(cuMemsetD32Async(weights, 700, words, loading));
    engine.stage("graphs", [&] {
      MUST(cuCtxSynchronize());
      engine.put("graph", [&] { engine.mix(out, weights); });
    });
    engine.run("graph");
    engine.show(out);
  }).expect_restored();
}

TEST(memory, a_large_table_of_small_numbers_costs_few_driver_calls_and_keeps_its_pointers) {
  ONLY_ON_EMULATOR();
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    engine.fill(engine.global("device_words"), 40);
    engine.stage("graphs", [&] {
      std::vector<CUdeviceptr> table{engine.global("device_words")};
      for (CUdeviceptr i = 1; i < 20'000; ++i) table.push_back((i % 100) << 32 | i);
      const CUdeviceptr own = engine.buffer(0, table.size() * 8);
      MUST(cuMemcpyHtoD(own, table.data(), table.size() * 8));
      MUST(cuCtxSynchronize());
      engine.put("graph", [&] { engine.launch("mix_table", out, own, 1); });
    });
    MUST_HOLD(has_shadow_memory || call_count("cuPointerGetAttributes") < 1000);
    engine.run("graph");
    engine.show(out);
  }).expect_restored();
}

TEST(memory, from_the_programs_own_mappings) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr segment = reserve(64 * two_mebibytes);
    if (!engine.is("mapped later")) map_at(segment);
    // A scratch mark goes with its mapping.
    map_at(segment + 4 * two_mebibytes);
    MUST(medusa_mark_scratch(segment + 4 * two_mebibytes, two_mebibytes));
    MUST(cuMemUnmap(segment + 4 * two_mebibytes, two_mebibytes));
    engine.stage("graphs", [&] {
      if (engine.is("mapped later")) map_at(segment);
      const CUdeviceptr own = reserve(2 * two_mebibytes);
      for (const CUdeviceptr address : {segment + 4 * two_mebibytes, own}) {
        map_at(address);
        engine.fill(address, 60);
      }
      engine.put_address("own", own);
      engine.put("graph", [&] {
        for (const CUdeviceptr in : {segment, segment + 4 * two_mebibytes, own}) engine.mix(out, in);
      });
    });
    engine.fill(segment, 50);
    engine.run("graph");
    engine.show(out);
    MUST(cuMemUnmap(engine.address("own"), two_mebibytes));
    MUST(cuMemAddressFree(engine.address("own"), 2 * two_mebibytes));
  });
  starts.expect_restored();
  starts.expect_miss("buffer_changed", "the program's mapping", "mapped later");
}

TEST(memory, on_several_gpus) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    program second("");
    const CUdevice first_device = engine.is("swapped") ? 1 : 0;
    engine.start(starts_fatbin, first_device);
    const CUdeviceptr here = engine.buffer(1);
    second.start(starts_fatbin, 1 - first_device);
    const CUdeviceptr there = second.buffer(100);
    CUfunction mix_there = second.function("mix");
    MUST(cuCtxEnablePeerAccess(engine.context, 0));
    MUST(cuCtxSetCurrent(engine.context));
    engine.stage("graphs", [&] {
      CUgraph graph = engine.capture([&] { engine.mix(here, here); });
      CUgraphNode first = nullptr;
      CUgraphNode node = nullptr;
      std::size_t count = 1;
      MUST(cuGraphGetNodes(graph, &first, &count));
      std::array<CUdeviceptr, 3> values{there, here, 4};
      std::array<void*, 3> arguments{values.data(), &values[1], &values[2]};
      const CUDA_KERNEL_NODE_PARAMS launch{mix_there, 1, 1, 1, words, 1, 1, 0, arguments.data()};
      MUST(cuCtxSetCurrent(second.context));
      MUST(cuGraphAddKernelNode(&node, graph, &first, 1, &launch));
      MUST(cuCtxSetCurrent(engine.context));
      const CUDA_MEMSET_NODE_PARAMS fill{there, 0, 6, 4, 2, 1};
      MUST(cuGraphAddMemsetNode(&first, graph, &node, 1, &fill, second.context));
      engine.put("graph", graph);
    });
    engine.run("graph");
    engine.show(there);
  });
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  starts.expect_restored();
  starts.expect_miss("gpu_changed", "another order", "swapped");
}

TEST(allocator, copies_between_gpus_need_no_peer_access) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    program second("");
    second.start(nullptr, 1);
    const CUdeviceptr far = second.buffer(70);
    engine.start();
    const CUdeviceptr near = engine.buffer(1);
    const CUdeviceptr other = engine.buffer(2, 1000);
    engine.stage("copies", [&] { MUST(cuMemcpyDtoDAsync(near, far, buffer_bytes, engine.stream)); });
    MUST(cuMemcpy(other, far, buffer_bytes));
    MUST(cuCtxSynchronize());
    engine.show(near);
    engine.show(other);
  });
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  starts.expect_restored();
}

TEST(allocator, serves_a_librarys_constructor_while_another_thread_allocates) {
  scenario([](program& engine) {
    engine.start();
    engine.buffer(0, 777);
    static CUcontext context = engine.context;
    static std::atomic<bool> is_inside = false;
    const auto constructor = +[] {
      is_inside = true;
      usleep(100'000);
      CUdeviceptr address = 0;
      MUST(cuCtxSetCurrent(context));
      MUST(cuMemAlloc(&address, 999));
    };
    setenv("MEDUSA_TEST_CONSTRUCTOR", std::to_string(reinterpret_cast<std::uintptr_t>(constructor)).c_str(),
           1);
    std::thread loader(
        [] { MUST_HOLD(dlopen(built("libexec/tests/libstarts_plugin.so").c_str(), RTLD_NOW) != nullptr); });
    while (!is_inside) usleep(1000);
    void* pinned = nullptr;
    MUST(cuMemAllocHost(&pinned, 4096));
    loader.join();
    MUST(cuMemFreeHost(pinned));
    add_plain_stage(engine);
  }).expect_captured();
}

void print_answers(program& engine, CUdeviceptr base, std::size_t size, CUdeviceptr address) {
  CUdeviceptr start = 0;
  std::size_t length = 0;
  const CUresult found = cuMemGetAddressRange(&start, &length, address);
  std::string line =
      found == CUDA_SUCCESS ? std::to_string(start - base) + ' ' + std::to_string(length - size) : "no range";
  for (auto attribute :
       {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS}) {
    std::array<CUdeviceptr, 2> values{};
    void* second = &values[1];
    line += ", " + std::to_string(cuPointerGetAttribute(values.data(), attribute, address));
    MUST(cuPointerGetAttributes(1, &attribute, &second, address));
    for (const CUdeviceptr value : values) {
      line += value == as_address(engine.context) ? " context"
              : value == address                  ? " itself"
              : value == base                     ? " base"
                                                  : ' ' + std::to_string(value);
    }
  }
  CUmemGenericAllocationHandle handle = 0;
  engine.print(line + (cuMemRetainAllocationHandle(&handle, as_pointer(address)) == CUDA_SUCCESS
                           ? ", a handle"
                           : ", no handle"));
}

TEST(allocator, answers_as_the_driver_does) {
  scenario([](program& engine) {
    engine.start();
    for (const std::size_t size : {std::size_t{1024}, 3 * two_mebibytes}) {
      const CUdeviceptr address = engine.buffer(1, size);
      const unsigned on = 1;
      MUST_HOLD(address % 256 == 0);
      print_answers(engine, address, size, address + 100);
      MUST(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
      print_answers(engine, address, size, address + 100);
      engine.print(std::to_string(cuMemFree(address + 256)) + ' ' +
                   std::to_string(cuMemFreeHost(as_pointer(address))));
      MUST(cuMemFree(address));
      if (size > two_mebibytes) print_answers(engine, address, size, address + 100);
    }
    void* pinned = nullptr;
    unsigned flags = 0;
    MUST(cuMemHostAlloc(&pinned, 4096, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    MUST(cuMemHostGetFlags(&flags, pinned));
    engine.print(std::to_string(flags) + ' ' + std::to_string(cuMemFree(as_address(pinned))));
    print_answers(engine, as_address(pinned), 4096, as_address(pinned) + 8);
    CUdeviceptr none = 0;
    for (const std::size_t size : {std::size_t{0}, std::size_t{1} << 40, SIZE_MAX})
      engine.print(std::to_string(cuMemAlloc(&none, size)));
    add_plain_stage(engine);
  }).expect_restored();
}

TEST(allocator, reuses_addresses_shares_granules_and_gives_memory_back) {
  ONLY_ON_EMULATOR();
  scenario([](program& engine) {
    engine.start();
    const bool is_preloaded = std::getenv("LD_PRELOAD") != nullptr;
    const unsigned long long before = live_count("bytes");
    const CUdeviceptr first = engine.buffer(1, 5 * two_mebibytes);
    MUST(cuMemFree(first));
    const CUdeviceptr second = engine.buffer(1, 4 * two_mebibytes);
    MUST(cuMemFree(second));
    std::vector<CUdeviceptr> small(1000);
    for (CUdeviceptr& address : small) MUST(cuMemAlloc(&address, 2000));
    MUST_HOLD(!is_preloaded || (first == second && live_count("bytes") - before == two_mebibytes));
    for (const CUdeviceptr address : small) MUST(cuMemFree(address));
    MUST_HOLD(live_count("bytes") == before);
    add_plain_stage(engine);
  }).expect_restored();
}

TEST(allocator, waits_for_the_gpu_before_freeing_and_leaves_captures_valid) {
  scenario([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr busy = engine.buffer(10, two_mebibytes);
    MUST(cuLaunchHostFunc(engine.stream, [](void*) { usleep(50'000); }, nullptr));
    engine.mix(out, busy);
    MUST(cuMemFree(busy));
    engine.show(out);

    const CUdeviceptr spare = engine.buffer(10, 2 * two_mebibytes);
    CUgraph graph = nullptr;
    MUST(cuStreamBeginCapture(engine.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    std::thread([&] {
      MUST(cuCtxSetCurrent(engine.context));
      MUST(cuMemFree(spare));
    }).join();
    engine.mix(out, out);
    MUST(cuStreamEndCapture(engine.stream, &graph));
    MUST_HOLD(cuMemsetD8(spare, 0, 1) != CUDA_SUCCESS);
    add_plain_stage(engine);
  }).expect_restored();
}

TEST(allocator, frees_everything_with_the_context) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    void* pinned = nullptr;
    MUST(cuMemAllocHost(&pinned, 100));
    std::memset(pinned, 0, 100);
    const CUdeviceptr out = engine.buffer(1, 3 * two_mebibytes);
    engine.stage("graphs", [&] {
      for (int i = 0; i < 200; ++i) engine.put(std::to_string(i), [&] { engine.mix(out, out); });
    });
    engine.run("7");
    engine.destroy_graphs();
    MUST(engine.is("reset") ? cuDevicePrimaryCtxReset(0) : cuDevicePrimaryCtxRelease(0));
    for (const char* kind : {"bytes", "mappings", "handles", "host_registrations", "graphs"})
      engine.print(kind + std::to_string(live_count(kind)));
    CUgraphExec exec = nullptr;
    MUST_HOLD(medusa_get_graph("199", &exec) == MEDUSA_NOT_FOUND);
    engine.start();
    engine.show(engine.buffer(9));
  });
  starts.expect_restored("reset");
  starts.expect_restored("release");
}

TEST(allocator, a_forked_child_can_exit) {
  scenario([](program& engine) {
    engine.start();
    add_plain_stage(engine);
    const pid_t child = fork();
    if (child == 0) _exit(medusa_ready());
    int status = 1;
    MUST_HOLD(waitpid(child, &status, 0) == child && status == 0);
    engine.run("plain");
  }).expect_restored();
}

// The graph here is rebuilt from its raw arguments, as Medusa rebuilds it.
TEST(addresses, a_saved_graph_fails_unless_they_repeat) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const std::array<CUdeviceptr, 2> buffers{engine.buffer(1), engine.buffer(100)};
    const std::string path = std::getenv("MEDUSA_TEST_ARGUMENTS");
    if (engine.is("save")) write_file(path, {reinterpret_cast<const char*>(buffers.data()), sizeof buffers});
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.mix(buffers[0], buffers[1]); }); });
    std::array<CUdeviceptr, 2> saved{};
    read_file(path).copy(reinterpret_cast<char*>(saved.data()), sizeof saved);
    CUgraphExec exec = nullptr;
    MUST(cuGraphInstantiate(&exec, engine.capture([&] { engine.mix(saved[0], saved[1]); }), 0));
    MUST(cuGraphLaunch(exec, engine.stream));
    const CUresult status = cuStreamSynchronize(engine.stream);
    engine.print(status == CUDA_ERROR_ILLEGAL_ADDRESS ? "illegal address" : std::to_string(status));
    if (status == CUDA_SUCCESS) engine.show(buffers[0]);
  });
  starts.changes["MEDUSA_TEST_ARGUMENTS"] = starts.folder / "arguments";
  const start saving = starts.normal("save");
  EXPECT_THAT(starts.normal().results, HasSubstr("illegal address"));
  starts.expect_captured("save");
  EXPECT_EQ(starts.restore().results, saving.results);
  EXPECT_THAT(saving.results, HasSubstr("132 164 196"));
}

}  // namespace
}  // namespace medusa::testing
