// Medusa backs the program's buffers with mappings and registered pages, for which drivers have other rules.
// None of those rules shows.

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

}  // namespace
}  // namespace medusa::testing
