// The calls for an engine that divides allocations itself, and so has checks of its own.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <span>
#include <thread>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

std::vector<std::pair<CUdeviceptr, std::size_t>> listed(medusa_memory_list which) {
  const medusa_range* ranges = nullptr;
  std::size_t count = 0;
  MUST(medusa_list_memory(which, &ranges, &count));
  std::vector<std::pair<CUdeviceptr, std::size_t>> all;
  for (const medusa_range& one : std::span(ranges, count)) all.emplace_back(one.address, one.bytes);
  return all;
}

medusa_mode mode() {
  medusa_mode now{};
  MUST(medusa_get_mode(&now));
  return now;
}

void tell_outcome(medusa_mode mode_before) {
  medusa_outcome outcome{};
  MUST(medusa_get_outcome(&outcome));
  std::fprintf(stderr, "mode %d, outcome %d, mode %d\n", mode_before, outcome, mode());
}

TEST(conditions, a_block_that_moved_inside_an_allocation_is_a_miss) {
  scenario starts([](program& engine) {
    engine.start();
    MUST(medusa_set_config("model", engine.is("moved, other config") ? "large" : "small"));
    const CUdeviceptr segment = engine.buffer(0, 4 * buffer_bytes);
    const CUdeviceptr block = segment + (engine.variant().starts_with("moved") ? 2 : 1) * buffer_bytes;
    engine.fill(block, 7);
    const void* was = nullptr;
    std::size_t size = 0;
    if (medusa_get_condition("block", &was, &size) == MEDUSA_OK && std::memcmp(was, &block, size) != 0)
      MUST(medusa_fail_condition("the block has moved"));
    MUST_HOLD(medusa_get_condition("other", &was, &size) == MEDUSA_NOT_FOUND && was == nullptr);
    const medusa_mode before = mode();
    engine.stage("graphs", [&] {
      engine.put("graph", [&] { engine.mix(segment, block); });
      MUST(medusa_put_condition("block", &block, sizeof block));
    });
    tell_outcome(before);
    engine.run_undescribed("graph");
    engine.show(segment);
  });
  EXPECT_THAT(starts.normal().err, HasSubstr("mode 0, outcome 0, mode 0"));
  const start captured = starts.expect_captured();
  EXPECT_THAT(captured.err, HasSubstr("mode 1, outcome 1, mode 1"));
  EXPECT_THAT(captured.err, HasSubstr("mode 3, outcome 2, mode 3"));
  EXPECT_THAT(starts.expect_stages("restored").err, HasSubstr("mode 2, outcome 2, mode 0"));
  EXPECT_THAT(starts.expect_miss("condition_failed", "the block has moved.", "moved").err,
              HasSubstr("mode 2, outcome 4, mode 0"));
  starts.expect_miss("config_changed", "large", "moved, other config");
}

TEST(conditions, those_of_the_last_stage_can_be_read_before_the_first) {
  scenario starts([](program& engine) {
    engine.start();
    for (const char* key : {"first", "second", "last"}) {
      const void* data = nullptr;
      std::size_t size = 0;
      if (medusa_get_condition(key, &data, &size) == MEDUSA_OK)
        std::fprintf(stderr, "found %.*s;", static_cast<int>(size), static_cast<const char*>(data));
    }
    for (const char* name : {"first", "second", "last"})
      engine.stage(name, [&] { MUST(medusa_put_condition(name, name, std::strlen(name))); });
    engine.print("started");
  });
  starts.expect_captured();
  EXPECT_THAT(starts.expect_stages("restored,restored,restored").err, HasSubstr("found first;found last;"));
}

TEST(conditions, a_stage_that_always_runs_needs_no_condition_and_fails_none) {
  scenario starts([](program& engine) {
    engine.start();
    MUST(medusa_fail_condition("this is for a stage that would have restored"));
    const medusa_mode before = mode();
    engine.stage("lazy", [&] {
      if (before == MEDUSA_MODE_RECORD) MUST(medusa_put_condition("layout", "a", 1));
      MUST(medusa_always_run("it fills a cache of the program's"));
      if (before != MEDUSA_MODE_NORMAL) MUST_HOLD(medusa_fail_condition("late") == MEDUSA_INVALID_STATE);
    });
    tell_outcome(before);
    add_plain_stage(engine);
  });
  const start captured = starts.expect_captured();
  EXPECT_THAT(captured.err, HasSubstr("it fills a cache of the program's"));
  EXPECT_THAT(captured.err, HasSubstr("mode 1, outcome 3"));
  EXPECT_THAT(starts.expect_stages("always_runs,restored").err, HasSubstr("mode 2, outcome 3, mode 2"));
}

TEST(conditions, only_a_value_that_differed_between_the_starts_of_capture_is_noise) {
  scenario starts([](program& engine) {
    engine.start();
    const std::map<std::string, std::string> values{{"process id", std::to_string(getpid())},
                                                    {"scale", engine.is("scaled") ? "2" : "1"}};
    for (const auto& [name, value] : values) {
      const void* was = nullptr;
      std::size_t size = 0;
      if (medusa_get_condition(name.c_str(), &was, &size) != MEDUSA_OK) continue;
      if (std::string(static_cast<const char*>(was), size) == value) continue;
      int is_noise = 0;
      MUST(medusa_is_noise(name.c_str(), &is_noise));
      if (is_noise == 0) MUST(medusa_fail_condition((name + " has changed").c_str()));
    }
    engine.stage("values", [&] {
      for (const auto& one : values)
        MUST(medusa_put_condition(one.first.c_str(), one.second.data(), one.second.size()));
    });
    engine.print("started");
  });
  EXPECT_THAT(starts.expect_captured().err, HasSubstr("noise: process id differs from start to start"));
  starts.expect_stages("restored");
  starts.expect_miss("condition_failed", "scale has changed", "scaled");
}

TEST(conditions, verify_lets_the_program_follow_the_archives_measurement) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr out = engine.buffer(0);
    unsigned measured = engine.is("less free memory") ? 7 : 8;
    const void* was = nullptr;
    std::size_t size = 0;
    if (medusa_get_condition("measured", &was, &size) == MEDUSA_OK) std::memcpy(&measured, was, size);
    engine.stage("graphs", [&] {
      engine.put("graph", [&] { engine.launch("store", out, measured); });
      MUST(medusa_put_condition("measured", &measured, sizeof measured));
    });
  });
  starts.expect_captured();
  const start verified = starts.verify("less free memory");
  EXPECT_EQ(verified.status, 0) << verified.err;
}

TEST(conditions, a_secret_among_the_arguments_is_compared_and_never_shown) {
  scenario starts([](program& engine) {
    engine.start();
    add_plain_stage(engine);
  });
  starts.engine.emplace_back("--api-key=hunter2");
  starts.expect_captured();
  EXPECT_THAT(run({starts.medusa, "inspect", starts.archive}).out, Not(HasSubstr("hunter")));
  starts.expect_stages("restored");
  starts.engine.back() = "--api-key=hunter3";
  EXPECT_THAT(starts.expect_miss("config_changed", "argument 2 has another value than at capture").err,
              Not(HasSubstr("hunter")));
}

TEST(conditions, a_changed_argument_is_named_by_its_flag) {
  scenario starts([](program& engine) {
    engine.start();
    add_plain_stage(engine);
  });
  starts.engine.insert(starts.engine.end(), {"--size", "8"});
  starts.expect_captured();
  starts.engine.back() = "4";
  starts.expect_miss("config_changed", R"(argument 3, after --size, was "8" at capture, and is now "4")");
}

TEST(conditions, a_program_that_used_no_gpu_fails_the_capture_with_its_own_reason) {
  scenario starts([](program& engine) {
    engine.stage("engine", [] { MUST(medusa_always_run("its settings are not supported")); });
    MUST(medusa_ready());
  });
  const start captured = starts.capture();
  EXPECT_NE(captured.status, 0);
  EXPECT_THAT(captured.err, HasSubstr("nothing can be recorded: its settings are not supported"));
}

TEST(conditions, an_event_query_waits_only_on_request) {
  scenario starts([](program& engine) {
    engine.start();
    add_plain_stage(engine);
    static std::atomic<bool> may_end = false;
    const auto hold = [](void*) { may_end.wait(false); };
    CUevent event = nullptr;
    MUST(cuEventCreate(&event, 0));
    MUST(cuLaunchHostFunc(engine.stream, hold, nullptr));
    MUST(cuEventRecord(event, engine.stream));
    MUST_HOLD(cuEventQuery(event) == CUDA_ERROR_NOT_READY);
    MUST(medusa_wait_in_event_queries(1));
    const std::jthread later([] {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      may_end = true;
      may_end.notify_all();
    });
    MUST(cuEventQuery(event));
    MUST(medusa_wait_in_event_queries(0));
  });
  starts.expect_captured();
  EXPECT_EQ(starts.restore().status, 0);
}

TEST(conditions, the_engine_can_state_a_stages_times) {
  scenario starts([](program& engine) {
    engine.start();
    int restored = 0;
    MUST(medusa_stage_begin("timed", &restored));
    MUST(medusa_put_value("value", "a", 1));
    MUST(medusa_set_stage_time(restored != 0 ? 2'000'000 : 7'000'000));
    MUST(medusa_stage_end(1));
  });
  EXPECT_THAT(starts.expect_captured().err, HasSubstr("time saved: 5"));
}

TEST(conditions, the_lists_have_pointers_writes_and_allocations) {
  scenario starts([](program& engine) {
    engine.start();
    const CUdeviceptr segment = engine.buffer(0, 8 * buffer_bytes);
    const auto block = [&](std::size_t number) { return segment + number * buffer_bytes; };
    MUST(medusa_mark_scratch(block(5), 2 * buffer_bytes));
    MUST(medusa_unmark_scratch(block(6), buffer_bytes));
    engine.stage("graphs", [&] {
      const CUdeviceptr own = engine.buffer(0);
      MUST(cuMemFree(engine.buffer(0, 100'000)));
      engine.put("graph", [&] { engine.mix(block(0), block(1)); });
      const CUdeviceptr pointer = block(3);
      MUST(cuMemcpyHtoD(block(2), &pointer, sizeof pointer));
      MUST(cuMemsetD8Async(block(5), 1, 2 * buffer_bytes, engine.stream));
      const auto used = listed(MEDUSA_MEMORY_USED);
      const auto allocated = listed(MEDUSA_MEMORY_ALLOCATED);
      if (mode() != MEDUSA_MODE_RECORD) return MUST_HOLD(used.empty() && allocated.empty());
      MUST_HOLD(used ==
                decltype(used)(
                    {{block(0), 1}, {block(1), 1}, {block(2), 8}, {block(3), 1}, {block(6), buffer_bytes}}));
      MUST_HOLD(allocated == decltype(allocated)({{own, buffer_bytes}}));
    });
    engine.show(block(6));
  });
  starts.expect_captured();
  starts.expect_stages("restored");
}

}  // namespace
}  // namespace medusa::testing
