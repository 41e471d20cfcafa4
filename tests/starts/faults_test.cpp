// Failing driver calls, and misuse of the API.

#include <unistd.h>

#include <array>
#include <thread>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

// Returns whether the failure that was asked for before has happened.
bool fail_call(unsigned long long nth) {
  return reinterpret_cast<int (*)(unsigned long long, int)>(emulator_function("medusa_emulator_fail_call"))(
             nth, CUDA_ERROR_UNKNOWN) != 0;
}

// Medusa keeps one stream for itself, and its reservation.
std::string live_objects() {
  std::string counts;
  for (const char* kind : {"bytes", "handles", "mappings", "host_registrations", "modules", "libraries",
                           "events", "graphs", "execs"}) {
    counts += std::string(kind) + ' ' + std::to_string(live_count(kind)) + ' ';
  }
  return counts;
}

void stage_with_everything(program& engine, CUdeviceptr out, CUdeviceptr in, CUdeviceptr segment) {
  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  CUdeviceptr global = 0;
  MUST(cuLibraryLoadData(&library, starts_rebuilt_fatbin, nullptr, nullptr, 0, nullptr, nullptr, 0));
  MUST(cuLibraryGetKernel(&kernel, library, "mix_globals"));
  MUST(cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 70'000, kernel, 0));
  MUST(cuLibraryGetGlobal(&global, nullptr, library, "device_words"));
  engine.fill(global, 20);

  // These two would give other results if a miss left a restore's writes in place.
  MUST(cuMemcpyDtoDAsync(out, in, 16, engine.stream));
  MUST(cuMemsetD32Async(in, 8, 4, engine.stream));

  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  MUST(cuMemCreate(&handle, two_mebibytes, &properties, 0));
  MUST(cuMemMap(segment, two_mebibytes, 0, handle, 0));
  MUST(cuMemRelease(handle));
  MUST(cuMemSetAccess(segment, two_mebibytes, &access, 1));
  engine.fill(segment, 25);

  void* pinned = nullptr;
  MUST(cuMemAllocHost(&pinned, buffer_bytes));
  std::memset(pinned, 1, buffer_bytes);
  const std::array inputs{in, segment, as_address(pinned), engine.buffer(30),
                          engine.buffer(40, two_mebibytes)};
  CUevent event = nullptr;
  MUST(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  for (const char* key : {"first", "second"}) {
    engine.put(key, [&] {
      engine.launch(reinterpret_cast<CUfunction>(kernel), out);
      for (const CUdeviceptr one : inputs) engine.mix(out, one, key[0]);
      MUST(cuMemsetD32Async(in + 64, key[0], 2, engine.stream));
      MUST(cuEventRecordWithFlags(event, engine.stream, CU_EVENT_RECORD_EXTERNAL));
    });
  }
}

// The variant is the number of the call that fails, counted from the beginning of the stage.
void engine_with_a_failing_call(program& engine) {
  engine.start();
  const CUdeviceptr out = engine.buffer(1);
  const CUdeviceptr in = engine.buffer(100, 1024);
  CUdeviceptr segment = 0;
  MUST(cuMemAddressReserve(&segment, two_mebibytes, 0, 0, 0));
  const std::string before = live_objects();

  int restored = 0;
  fail_call(std::stoull(engine.variant()));
  MUST(medusa_stage_begin("graphs", &restored));

  for (const char* key : {"second", "first"}) {
    CUgraphExec exec = nullptr;
    if (restored == 0 || medusa_get_graph(key, &exec) == MEDUSA_OK) continue;
    MUST_HOLD(exec == nullptr && std::strstr(medusa_last_error(), "CUDA_ERROR_UNKNOWN") != nullptr);
  }
  if (!fail_call(0)) std::fputs("no call failed\n", stderr);

  CUcontext current = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  MUST(cuCtxPopCurrent(&current));
  MUST_HOLD(current == engine.context && cuCtxPopCurrent(&current) != CUDA_SUCCESS);
  MUST(cuCtxSetCurrent(engine.context));
  MUST(cuThreadExchangeStreamCaptureMode(&mode));
  MUST_HOLD(mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
  if (restored == 0) {
    MUST_HOLD(live_objects() == before);
    stage_with_everything(engine, out, in, segment);
  }
  MUST(medusa_stage_end(1));
  engine.run("first");
  engine.run("second");
  MUST_HOLD(live_count("execs") == 2 && live_count("graphs") <= 2);
  for (const char* kind : {"libraries", "events"}) engine.print(kind + std::to_string(live_count(kind)));
  if (restored != 0)
    MUST_HOLD(live_count("mappings") == 3 && live_count("handles") == 2 &&
              live_count("host_registrations") == 1);
  engine.show(out);
}

TEST(faults, any_driver_call_of_a_restore_may_fail) {
  ONLY_ON_EMULATOR();
  scenario starts(engine_with_a_failing_call);
  starts.expect_restored("0");
  const start expected = starts.normal("0");
  std::map<std::string, int> outcomes;
  for (int call = 1;; ++call) {
    const start actual = starts.restore(std::to_string(call));
    ASSERT_EQ(actual.status, 0) << "call " << call << '\n' << actual;
    ASSERT_EQ(actual.results, expected.results) << "call " << call;
    ASSERT_THAT(actual.err, HasSubstr(actual.stages == "restored" ? "restored 1" : "CUDA_ERROR_UNKNOWN"))
        << "call " << call;
    if (actual.err.find("no call failed") != std::string::npos) break;
    ++outcomes[actual.stages];
  }
  EXPECT_THAT(outcomes, ::testing::ElementsAre(::testing::Pair("driver_error", ::testing::Gt(50)),
                                               ::testing::Pair("restored", ::testing::Gt(20))));
}

// Here the failure may also hit one of Medusa's calls inside the program's first allocations.
TEST(faults, any_driver_call_before_the_first_stage_may_fail) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    std::array<CUdeviceptr, 2> buffers{};
    fail_call(std::stoull(engine.variant()));
    for (CUdeviceptr& one : buffers) {
      if (cuMemAlloc(&one, buffer_bytes) != CUDA_SUCCESS) MUST(cuMemAlloc(&one, buffer_bytes));
    }
    if (!fail_call(0)) std::fputs("no call failed\n", stderr);
    engine.fill(buffers[0], 1);
    engine.fill(buffers[1], 100);
    engine.stage("graphs", [&] { engine.put("graph", [&] { engine.mix(buffers[0], buffers[1]); }); });
    engine.run("graph");
    engine.show(buffers[0]);
  });
  starts.expect_restored("0");
  const start expected = starts.normal("0");
  int call = 1;
  for (;; ++call) {
    const start actual = starts.restore(std::to_string(call));
    ASSERT_EQ(actual.results, expected.results) << "call " << call << '\n' << actual;
    ASSERT_EQ(actual.status, 0) << actual;
    ASSERT_THAT(actual.err, HasSubstr(actual.stages == "restored" ? "restored 1" : "runs normally: "))
        << call;
    if (actual.err.find("no call failed") != std::string::npos) break;
  }
  EXPECT_GT(call, 4);
}

void misuse(program& engine) {
  engine.start();
  const auto expect = [&](medusa_status status, medusa_status expected, const char* text) {
    if (status == expected && std::strstr(medusa_last_error(), text) != nullptr) return;
    std::fprintf(stderr, "expected %d and \"%s\", got %d and \"%s\"\n", expected, text, status,
                 medusa_last_error());
    _exit(1);
  };
  const CUdeviceptr out = engine.buffer(1);
  CUgraph graph = engine.capture([&] { engine.mix(out, out); });
  auto* exec = reinterpret_cast<CUgraphExec>(&graph);
  const void* data = &graph;
  std::size_t size = 1;
  int restored = 1;

  expect(medusa_stage_end(1), MEDUSA_INVALID_STATE, "no stage is open");
  expect(medusa_put_value("key", "x", 1), MEDUSA_INVALID_STATE, "no stage is open");
  expect(medusa_stage_begin(nullptr, &restored), MEDUSA_INVALID_ARGUMENT, "name is null");
  expect(medusa_stage_begin("", &restored), MEDUSA_INVALID_ARGUMENT, "name is empty");
  expect(medusa_stage_begin("stage", nullptr), MEDUSA_INVALID_ARGUMENT, "null");
  expect(medusa_set_config("key", nullptr), MEDUSA_INVALID_ARGUMENT, "value is null");
  expect(medusa_set_config(nullptr, "value"), MEDUSA_INVALID_ARGUMENT, "key is null");
  expect(medusa_name_buffer("name", 0, 1), MEDUSA_INVALID_ARGUMENT, "address is null");
  expect(medusa_mark_scratch(out, SIZE_MAX), MEDUSA_INVALID_ARGUMENT, "past the end");
  expect(medusa_bind_event("event", nullptr), MEDUSA_INVALID_ARGUMENT, "event is null");
  expect(medusa_set_ranks(2, 2, nullptr, nullptr), MEDUSA_INVALID_ARGUMENT, "rank");
  expect(medusa_set_ranks(0, 2, nullptr, nullptr), MEDUSA_INVALID_ARGUMENT, "all-gather");
  expect(medusa_get_graph("unknown", &exec), MEDUSA_NOT_FOUND, "\"unknown\"");
  expect(medusa_get_value("new\nline", &data, &size), MEDUSA_NOT_FOUND, R"("new\x0aline")");
  expect(medusa_get_graph("key", nullptr), MEDUSA_INVALID_ARGUMENT, "null");
  expect(medusa_get_value("key", nullptr, &size), MEDUSA_INVALID_ARGUMENT, "null");
  MUST_HOLD(restored == 0 && exec == nullptr && data == nullptr && size == 0);

  MUST(medusa_stage_begin("stage", &restored));
  int inner = 1;
  expect(medusa_stage_begin("inner", &inner), MEDUSA_INVALID_STATE, "do not nest");
  expect(medusa_ready(), MEDUSA_INVALID_STATE, "\"stage\" is open");
  expect(medusa_put_graph("key", nullptr, 0), MEDUSA_INVALID_ARGUMENT, "graph is null");
  expect(medusa_put_value("key", nullptr, 1), MEDUSA_INVALID_ARGUMENT, "data is null");
  expect(medusa_set_ranks(
             1, 2, [](void*, const void*, void*, std::size_t) { return 0; }, nullptr),
         MEDUSA_INVALID_STATE, "cannot change");
  std::thread([&] {
    expect(medusa_stage_end(1), MEDUSA_INVALID_STATE, "another thread");
    expect(medusa_put_graph("key", graph, 0), MEDUSA_INVALID_STATE, "another thread");
  }).join();
  if (restored == 0) {
    engine.put("key", graph);
    MUST(medusa_put_value("empty", nullptr, 0));
    expect(medusa_put_graph("key", graph, 0), MEDUSA_INVALID_ARGUMENT, "used already");
    expect(medusa_put_value("key", "x", 1), MEDUSA_INVALID_ARGUMENT, "used already");
  } else {
    MUST(medusa_get_value("empty", &data, &size));
    expect(medusa_get_value("key", &data, &size), MEDUSA_NOT_FOUND, "no value");
  }
  MUST(medusa_stage_end(1));
  engine.run("key");
  engine.show(out);
}

TEST(api, misuse_is_an_error_with_a_message_and_spoils_nothing) {
  scenario starts(misuse);
  const start captured = starts.expect_captured();
  const start restored = starts.restore();
  EXPECT_EQ(restored.status, 0) << restored;
  EXPECT_EQ(restored.stages, "restored");
  EXPECT_THAT(restored.results, HasSubstr("33 65 97"));
  starts.archive += ".missing";
  EXPECT_EQ(starts.restore().results, restored.results);
}

TEST(api, a_restored_stage_that_the_program_discards_is_withdrawn) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    int restored = 0;
    MUST(medusa_stage_begin("first", &restored));
    if (restored == 0) engine.put("graph", [&] { engine.mix(out, out); });
    MUST(medusa_stage_end(engine.is("discard") ? 0 : 1));
    CUgraphExec exec = nullptr;
    if (engine.is("discard")) MUST_HOLD(medusa_get_graph("graph", &exec) == MEDUSA_NOT_FOUND);
    add_plain_stage(engine);
  });
  starts.expect_captured();
  starts.expect_miss("restored,earlier_miss", "\"first\" failed", "discard");
}

TEST(api, a_start_may_have_a_thousand_stages_and_ask_from_many_threads) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(1);
    constexpr int count = 1000;
    int restored = 0;
    for (int i = 0; i < count; ++i) {
      restored +=
          engine.stage("piece", [&] { engine.put(std::to_string(i), [&] { engine.mix(out, out, i); }); }) ? 1
                                                                                                          : 0;
    }
    std::vector<std::jthread> threads;
    for (int first = count - 1; restored != 0 && first > count - 5; --first) {
      threads.emplace_back([first] {
        CUgraphExec exec = nullptr;
        for (int i = first; i >= 0; i -= 2) MUST(medusa_get_graph(std::to_string(i).c_str(), &exec));
      });
    }
    for (int i = 0; i < count; ++i) engine.run_undescribed(std::to_string(i));
    engine.show(out);
  });
  starts.expect_captured();
  std::string all = "restored";
  for (int i = 1; i < 1000; ++i) all += ",restored";
  starts.expect_stages(all);
}

}  // namespace
}  // namespace medusa::testing
