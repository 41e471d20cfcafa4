// A program under Medusa ends, and handles signals, as it does without.

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "tests/starts/scenario.hpp"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define NOT_UNDER_SANITIZERS() GTEST_SKIP() << "Sanitizers object to a process that ends this way."
#else
#define NOT_UNDER_SANITIZERS()
#endif

namespace medusa::testing {
namespace {

constexpr int handlers_status = 7;

// The pause lets Medusa's threads run into whatever lock the interrupted code holds.
void exit_after_a_pause(int) {
  usleep(50'000);
  std::exit(handlers_status);  // NOLINT(bugprone-signal-handler)
}

// The emulator writes the result while it holds its lock, so the handler of SIGSEGV runs under that lock.
// A signal from outside hits such a moment only by chance.
void fault_inside_the_driver() { cuCtxGetDevice(as_pointer<CUdevice>(4096)); }

CUgraph long_graph(program& engine, CUdeviceptr out) {
  return engine.capture([&] {
    for (unsigned node = 0; node < 200; ++node) engine.mix(out, out, node);
  });
}

void stage_of_many_graphs(program& engine, CUdeviceptr out) {
  engine.stage("graphs", [&] {
    CUgraph graph = long_graph(engine, out);
    for (int number = 0; number < 50; ++number) engine.put(std::to_string(number), graph);
  });
}

TEST(ending, a_handler_may_end_the_process_under_the_drivers_lock) {
  ONLY_ON_EMULATOR();
  NOT_UNDER_SANITIZERS();
  scenario starts([](program& engine) {
    engine.start();
    if (engine.is("exit")) std::signal(SIGSEGV, exit_after_a_pause);
    if (engine.is("quick_exit")) std::signal(SIGSEGV, [](int) { std::quick_exit(handlers_status); });
    if (engine.is("_exit")) std::signal(SIGSEGV, [](int) { _exit(handlers_status); });
    stage_of_many_graphs(engine, engine.buffer(1));
    if (!engine.is("")) fault_inside_the_driver();
  });
  starts.options = {"--no-check"};
  starts.expect_captured();
  starts.options.clear();
  for (const char* variant : {"quick_exit", "_exit"})
    EXPECT_EQ(starts.restore(variant).status, handlers_status);
  const start by_exit = starts.restore("exit");
  EXPECT_EQ(by_exit.status, handlers_status) << by_exit;
  EXPECT_EQ(by_exit.stages, "restored") << "the report needs no lock of the driver's";
}

TEST(ending, a_handler_may_call_exit_in_a_program_with_no_medusa_calls) {
  ONLY_ON_EMULATOR();
  NOT_UNDER_SANITIZERS();
  scenario starts([](program& engine) {
    engine.start();
    std::signal(SIGSEGV, exit_after_a_pause);
    const CUdeviceptr out = engine.buffer(1);
    if (engine.is("fault")) fault_inside_the_driver();
    CUgraph graph = long_graph(engine, out);
    CUgraphExec exec = nullptr;
    for (int number = 0; number < 50; ++number) MUST(cuGraphInstantiateWithFlags(&exec, graph, 0));
  });
  starts.options = {"--no-check"};
  starts.expect_captured();
  starts.options.clear();
  EXPECT_EQ(starts.restore("fault").status, handlers_status);
}

// Medusa reads the value while it holds its own lock.
TEST(ending, a_handler_may_call_exit_under_medusas_lock_in_every_kind_of_start) {
  NOT_UNDER_SANITIZERS();
  scenario starts([](program& engine) {
    engine.start();
    std::signal(SIGSEGV, exit_after_a_pause);
    add_plain_stage(engine);
    medusa_mode mode = MEDUSA_MODE_NORMAL;
    MUST(medusa_get_mode(&mode));
    engine.stage("values", [&] {
      MUST(medusa_always_run("the test needs it"));
      if (engine.is(std::to_string(mode))) medusa_put_value("key", as_pointer(4096), 64);
    });
  });
  for (const medusa_mode mode : {MEDUSA_MODE_RECORD, MEDUSA_MODE_CHECK})
    EXPECT_THAT(starts.capture(std::to_string(mode)).err, HasSubstr("exited with status 7")) << mode;
  starts.expect_captured();
  EXPECT_EQ(starts.restore(std::to_string(MEDUSA_MODE_RESTORE)).status, handlers_status);
}

// Sharing a buffer starts a thread of Medusa's that serves for as long as the process lives.
TEST(ending, the_process_ends_with_the_programs_last_thread_and_not_before) {
  ONLY_ON_EMULATOR();  // NVIDIA's driver has threads of its own that never end
  NOT_UNDER_SANITIZERS();
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    CUipcMemHandle handle{};
    MUST(cuIpcGetMemHandle(&handle, out));
    add_plain_stage(engine);
    MUST(cuDevicePrimaryCtxReset(0));
    std::thread([&engine] {
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
      engine.print("the last thread ran to its end");
    }).detach();
    pthread_exit(nullptr);
  });
  starts.changes["GTEST_CATCH_EXCEPTIONS"] = "0";  // it would catch the unwinding of the main thread
  starts.expect_captured();
  EXPECT_THAT(starts.expect_stages("restored").results, HasSubstr("ran to its end"));
}

TEST(ending, a_start_after_the_main_thread_has_ended_is_checked_like_any_other) {
  NOT_UNDER_SANITIZERS();
  scenario starts([](program& engine) {
    std::thread([&engine] {
      while (access("/proc/self/exe", F_OK) == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      engine.start();
      add_plain_stage(engine);
      std::exit(engine.finish());
    }).detach();
    pthread_exit(nullptr);
  });
  starts.changes["GTEST_CATCH_EXCEPTIONS"] = "0";  // it would catch the unwinding of the main thread
  starts.expect_restored();
  starts.engine.emplace_back("--gtest_color=no");
  starts.expect_miss("config_changed", "argument 2 was not given");
}

TEST(ending, medusas_threads_take_none_of_the_programs_signals) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    CUipcMemHandle handle{};
    MUST(cuIpcGetMemHandle(&handle, out));
    add_plain_stage(engine);
    // The signal would kill the process on any thread that had not blocked it.
    sigset_t awaited;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &awaited, nullptr);
    kill(getpid(), SIGUSR1);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    engine.print(std::to_string(sigwaitinfo(&awaited, nullptr)));
  });
  ONLY_ON_EMULATOR();  // NVIDIA's driver has threads of its own
  starts.expect_restored();
}

TEST(ending, a_cancelled_thread_finishes_its_call_first) {
  NOT_UNDER_SANITIZERS();
  scenario starts([](program& engine) {
    engine.start();
    add_plain_stage(engine);
    std::atomic<bool> has_returned = false;
    std::thread([&] {
      pthread_cancel(pthread_self());
      has_returned = medusa_ready() == MEDUSA_OK;  // it writes the log and the report
      pthread_testcancel();
    }).join();
    MUST_HOLD(has_returned);
  });
  starts.expect_restored();
}

}  // namespace
}  // namespace medusa::testing
