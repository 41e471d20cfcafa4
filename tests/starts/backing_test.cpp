// Medusa backs the program's buffers with mappings and registered pages, for which drivers have other rules.
// None of those rules shows.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <thread>

#include "tests/starts/sharing.hpp"
#include "tests/support/copies.hpp"

namespace medusa::testing {
namespace {

TEST(pinned_memory, stays_with_the_gpu_across_a_fork) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    void* pinned = nullptr;
    MUST(cuMemAllocHost(&pinned, buffer_bytes));
    std::memset(pinned, 1, buffer_bytes);
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.mix(out, as_address(pinned)); }); });
    std::array<int, 2> ends{};
    MUST(pipe(ends.data()));
    const pid_t child = fork();
    if (child == 0) _exit(static_cast<int>(read(ends[0], ends.data(), 1)));
    std::memset(pinned, 2, buffer_bytes);
    MUST_HOLD(write(ends[1], "", 1) == 1 && waitpid(child, nullptr, 0) == child);
    engine.run("graph");
    engine.show(out);
  });
  starts.changes["MEDUSA_EMULATOR_QUIRKS"] = "fork-detaches-pages";
  starts.expect_restored();
}

void wait_until(const std::function<bool()>& condition) {
  for (int waited = 0; !condition(); ++waited) {
    MUST_HOLD(waited < 20'000);  // the program hangs
    usleep(1000);
  }
}

// The GPU's work waits for this thread, as it does for NCCL's proxy thread, and another thread's allocation
// waits inside the driver for that work.
TEST(a_waiting_allocation, holds_up_no_question_or_copy) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    MUST(medusa_set_config("stages", "follow"));
    const CUdeviceptr out = engine.buffer(1);
    const CUdeviceptr in = engine.buffer(70);
    const CUdeviceptr freed = engine.buffer(0, 640);
    CUstream held = nullptr;
    MUST(cuStreamCreate(&held, CU_STREAM_NON_BLOCKING));
    static std::atomic<int> step = 0;
    MUST(cuLaunchHostFunc(engine.stream, [](void*) { wait_until([] { return step >= 1; }); }, nullptr));
    MUST(cuMemFreeAsync(freed, engine.stream));
    MUST(cuLaunchHostFunc(held, [](void*) { wait_until([] { return step >= 2; }); }, nullptr));
    std::atomic<bool> has_allocated = false;
    std::thread allocator([&] {
      void* pinned = nullptr;
      MUST(cuCtxSetCurrent(engine.context));
      MUST(cuMemAllocHost(&pinned, 100));
      has_allocated = true;
    });
    wait_until([&] { return has_allocated || call_count("cuMemHostRegister") != 0; });
    step = 1;
    MUST(cuStreamSynchronize(engine.stream));

    CUdeviceptr base = 0;
    CUcontext owner = nullptr;
    const unsigned on = 1;
    MUST(cuMemGetAddressRange(&base, nullptr, in + 4));
    MUST(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, in));
    MUST(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, in));
    MUST_HOLD(base == in && owner == engine.context);
    MUST(cuMemcpyAsync(out, in, buffer_bytes, engine.stream));
    engine.show(out);
    step = 2;
    allocator.join();
    add_plain_stage(engine);
  });
  starts.changes["MEDUSA_EMULATOR_QUIRKS"] = "registering-waits";
  starts.expect_restored();
}

// Each copy gets fresh granules, to which no earlier copy has given access.
TEST(copies, of_every_kind_cross_between_gpus) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    program second = start_two_ranks_on_two_gpus(engine);
    const auto far_buffer = [&](bool is_imported) {
      MUST(cuCtxSetCurrent(second.context));
      CUdeviceptr far = second.buffer(70 + engine.rank, two_mebibytes);
      if (CUipcMemHandle handle{}; is_imported) {
        MUST(cuIpcGetMemHandle(&handle, far));
        engine.gather(&handle, sizeof handle)
            .copy(handle.reserved, sizeof handle, (1 - engine.rank) * sizeof handle);
        MUST(cuIpcOpenMemHandle(&far, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
      }
      MUST(cuCtxSetCurrent(engine.context));
      return far;
    };
    for (const bool is_imported : {false, true}) {
      for (const auto& [name, copy] : ways_to_copy()) {
        const CUdeviceptr near = engine.buffer(1, two_mebibytes);
        must(copy(near, far_buffer(is_imported), buffer_bytes, engine.stream), name.c_str(), __FILE__,
             __LINE__);
        engine.show(near);
      }
    }
    const std::array near{engine.buffer(1, two_mebibytes), engine.buffer(1, two_mebibytes)};
    const std::array far{far_buffer(false), far_buffer(true)};
    engine.stage("graphs", [&] {
      engine.put("graph", [&] {
        for (const int i : {0, 1}) MUST(cuMemcpyAsync(near[i], far[i], buffer_bytes, engine.stream));
      });
    });
    engine.run_undescribed("graph");
    for (const CUdeviceptr one : near) engine.show(one);
    meet(engine);
  });
  starts.changes["MEDUSA_EMULATOR_DEVICES"] = "2";
  starts.options = {"--no-check"};  // the buffers are large, and no stage writes them
  starts.expect_captured();
  starts.options = {};
  EXPECT_THAT(starts.expect_stages("restored | restored").err, Not(HasSubstr("node by node")));
}

// Rank 0 creates the object, and rank 1 imports it.
CUmemGenericAllocationHandle shared_multicast_object(program& engine, int socket) {
  CUmemGenericAllocationHandle object = 0;
  if (engine.rank == 0) {
    const CUmulticastObjectProp properties{2, two_mebibytes, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
    MUST(cuMulticastCreate(&object, &properties));
    send_handle(socket, object);
  } else {
    object = receive_handle(socket);
  }
  MUST(cuMulticastAddDevice(object, engine.rank));
  return object;
}

CUdeviceptr map_granule(CUmemGenericAllocationHandle handle, CUdevice device) {
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUdeviceptr address = 0;
  MUST(cuMemAddressReserve(&address, two_mebibytes, 0, 0, 0));
  MUST(cuMemMap(address, two_mebibytes, 0, handle, 0));
  MUST(cuMemSetAccess(address, two_mebibytes, &access, 1));
  return address;
}

TEST(multicast, binds_what_it_would_without_medusa_and_is_never_read) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    std::array<int, 2> ends{};
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()));
    engine.become_ranks(2);
    engine.start(starts_fatbin, engine.rank);
    const CUmemGenericAllocationHandle object = shared_multicast_object(engine, ends[engine.rank]);
    const CUdeviceptr out = engine.buffer(1, two_mebibytes);
    MUST_HOLD(cuMulticastBindAddr(object, 0, out, two_mebibytes, 0) == CUDA_ERROR_INVALID_VALUE);
    const CUmemAllocationProp properties{CU_MEM_ALLOCATION_TYPE_PINNED,
                                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                         {CU_MEM_LOCATION_TYPE_DEVICE, engine.rank}};
    CUmemGenericAllocationHandle memory = 0;
    MUST(cuMemCreate(&memory, two_mebibytes, &properties, 0));
    MUST(cuMulticastBindAddr(object, 0, map_granule(memory, engine.rank), two_mebibytes, 0));
    const CUdeviceptr to_all = map_granule(object, engine.rank);
    MUST(cuMemRelease(object));
    if (engine.is("reads")) {
      MUST(cuMemcpyAsync(out, to_all, 4, engine.stream));
      MUST_HOLD(cuStreamSynchronize(engine.stream) == CUDA_ERROR_ILLEGAL_ADDRESS);
      return;
    }
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.launch("mix_table", out, to_all, 0); }); });
    engine.run("graph");
    engine.show(out);
    meet(engine);
  });
  starts.changes = {{"MEDUSA_EMULATOR_DEVICES", "2"}, {"MEDUSA_EMULATOR_QUIRKS", "multicast"}};
  EXPECT_EQ(starts.normal("reads").status, 0);
  EXPECT_THAT(starts.expect_captured().err, Not(HasSubstr("emulator")));
  starts.expect_stages("restored | restored");
}

// A multicast object for this process's one GPU, and the memory to bind to it.
struct lone_multicast {
  lone_multicast() {
    const CUmulticastObjectProp of_object{1, two_mebibytes};
    const CUmemAllocationProp of_memory{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                        .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    MUST(cuMulticastCreate(&object, &of_object));
    MUST(cuMemCreate(&memory, two_mebibytes, &of_memory, 0));
  }
  void add_gpu() const { MUST(cuMulticastAddDevice(object, 0)); }
  void bind() const { MUST(cuMulticastBindMem(object, 0, memory, 0, two_mebibytes, 0)); }

  CUmemGenericAllocationHandle object = 0;
  CUmemGenericAllocationHandle memory = 0;
};

TEST(multicast, a_stage_that_adds_a_gpu_or_unbinds_memory_always_runs) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    const lone_multicast team;
    if (engine.is("unbinds")) {
      team.add_gpu();
      team.bind();
    }
    engine.stage("changes", [&] {
      if (engine.is("adds")) team.add_gpu();
      if (engine.is("unbinds")) MUST(cuMulticastUnbind(team.object, 0, 0, two_mebibytes));
      engine.put("graph", [&] { engine.mix(out, out); });
    });
    add_plain_stage(engine);
  });
  starts.changes["MEDUSA_EMULATOR_QUIRKS"] = "multicast";
  starts.expect_always_runs("it calls cuMulticastAddDevice", "adds");
  starts.expect_always_runs("it calls cuMulticastUnbind", "unbinds");
}

TEST(multicast, is_still_never_read_after_a_second_reference_is_released) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    const lone_multicast team;
    team.add_gpu();
    team.bind();
    CUmemGenericAllocationHandle retained = 0;
    MUST(cuMemRetainAllocationHandle(&retained, as_pointer(map_granule(team.object, 0))));
    MUST(cuMemRelease(retained));
    const CUdeviceptr to_all = map_granule(team.object, 0);
    const CUdeviceptr out = engine.buffer(1);
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.launch("mix_table", out, to_all, 0); }); });
    engine.run("graph");
    engine.show(out);
  });
  starts.changes["MEDUSA_EMULATOR_QUIRKS"] = "multicast";
  starts.expect_restored();
}

}  // namespace
}  // namespace medusa::testing
