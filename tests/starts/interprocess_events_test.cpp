// Events that ranks share.

#include <unistd.h>

#include "tests/starts/ranks.hpp"

namespace medusa::testing {
namespace {

CUevent make_shared_event() {
  CUevent event = nullptr;
  MUST(cuEventCreate(&event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING));
  return event;
}

template <typename Handle>
Handle from_rank_0(program& engine, Handle handle) {
  engine.gather(&handle, sizeof handle).copy(handle.reserved, sizeof handle);
  return handle;
}

// Rank 0 writes a buffer late, and then records an event. Rank 1 waits for the event, and reads the buffer.
// If the wait is lost, rank 1 prints the buffer's old contents.
class producer_and_consumer {
 public:
  explicit producer_and_consumer(program& engine) : engine_(engine) {
    engine.become_ranks(2);
    engine.start();
    out_ = engine.buffer(1);
    shared_ = engine.buffer(100, two_mebibytes);
    CUipcMemHandle handle{};
    if (is_producer()) MUST(cuIpcGetMemHandle(&handle, shared_));
    handle = from_rank_0(engine, handle);
    if (!is_producer()) MUST(cuIpcOpenMemHandle(&shared_, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    MUST(cuStreamCreate(&side_, CU_STREAM_NON_BLOCKING));
  }

  [[nodiscard]] bool is_producer() const { return engine_.rank == 0; }

  CUipcEventHandle export_event() {
    CUipcEventHandle handle{};
    if (is_producer()) MUST(cuIpcGetEventHandle(&handle, event = make_shared_event()));
    return from_rank_0(engine_, handle);
  }

  void open_event(const CUipcEventHandle& handle) {
    if (!is_producer()) MUST(cuIpcOpenEventHandle(&event, handle));
  }

  // Returns once both ranks know that the record has been queued.
  void produce() {
    if (is_producer()) {
      delay(side_);
      MUST(cuMemsetD32Async(shared_, 7, words, side_));
      MUST(cuEventRecord(event, side_));
    }
    engine_.gather("", 1);
  }

  static void delay(CUstream stream) {
    MUST(cuLaunchHostFunc(stream, [](void*) { usleep(100'000); }, nullptr));
  }

  void write() { engine_.launch("store", shared_, 7U); }
  void read() { engine_.mix(out_, shared_); }

  void finish() {
    engine_.show(out_);
    MUST(cuStreamSynchronize(side_));
    meet(engine_);
    add_plain_stage(engine_);
  }

  CUevent event = nullptr;

 private:
  program& engine_;
  CUdeviceptr out_ = 0;
  CUdeviceptr shared_ = 0;
  CUstream side_ = nullptr;
};

void expect_both_run(scenario& starts, const std::string& variant, const std::string& reason) {
  const start captured = starts.expect_captured(variant);
  EXPECT_THAT(captured.out + captured.err, HasSubstr(reason)) << variant;
  starts.expect_stages("always_runs,restored | always_runs,restored", variant);
}

TEST(interprocess_events, a_stage_that_exports_or_opens_one_always_runs) {
  scenario starts([](program& engine) {
    producer_and_consumer pair(engine);
    CUipcEventHandle handle{};
    if (engine.is("opens")) handle = pair.export_event();
    engine.stage("connect", [&] {
      if (engine.is("opens")) return pair.open_event(handle);
      handle = pair.export_event();
    });
    if (engine.is("exports")) pair.open_event(handle);
    pair.produce();
    MUST(cuStreamWaitEvent(engine.stream, pair.event, 0));
    pair.read();
    pair.finish();
  });
  expect_both_run(starts, "exports", "it calls cuIpcGetEventHandle");
  expect_both_run(starts, "opens", "it calls cuIpcOpenEventHandle");
}

TEST(interprocess_events, a_stage_that_waits_for_one_always_runs) {
  scenario starts([](program& engine) {
    producer_and_consumer pair(engine);
    pair.open_event(pair.export_event());
    pair.produce();
    engine.stage("wait", [&] {
      if (pair.is_producer()) return;
      if (engine.is("cuStreamWaitEvent")) MUST(cuStreamWaitEvent(engine.stream, pair.event, 0));
      if (engine.is("cuEventSynchronize")) MUST(cuEventSynchronize(pair.event));
      while (engine.is("cuEventQuery") && cuEventQuery(pair.event) == CUDA_ERROR_NOT_READY) usleep(1000);
    });
    if (!pair.is_producer()) pair.read();
    pair.finish();
  });
  for (const std::string call : {"cuStreamWaitEvent", "cuEventSynchronize", "cuEventQuery"})
    expect_both_run(starts, call, "it waits for an interprocess event with " + call);
}

TEST(interprocess_events, graphs_restore_with_one_that_is_bound) {
  scenario starts([](program& engine) {
    producer_and_consumer pair(engine);
    pair.open_event(pair.export_event());
    if (!engine.is("unbound")) MUST(medusa_bind_event("written", pair.event));
    engine.stage("graphs", [&] {
      engine.put("graph", [&] {
        if (pair.is_producer()) {
          pair.write();
          MUST(cuEventRecordWithFlags(pair.event, engine.stream, CU_EVENT_RECORD_EXTERNAL));
        } else {
          MUST(cuStreamWaitEvent(engine.stream, pair.event, CU_EVENT_WAIT_EXTERNAL));
          pair.read();
        }
      });
    });
    if (pair.is_producer()) {
      producer_and_consumer::delay(engine.stream);
      engine.run_undescribed("graph");
    }
    engine.gather("", 1);
    if (!pair.is_producer()) engine.run_undescribed("graph");
    pair.finish();
  });
  starts.expect_captured();
  starts.expect_stages("restored,restored | restored,restored");
  expect_both_run(starts, "unbound", "its event is an interprocess one");
}

// A restore has finished its writes when it returns, so there is nothing left for a record to stand for.
TEST(interprocess_events, a_stage_that_only_makes_or_records_one_restores) {
  scenario starts([](program& engine) {
    producer_and_consumer pair(engine);
    pair.open_event(pair.export_event());
    engine.stage("record", [&] {
      MUST(cuEventDestroy(make_shared_event()));
      pair.produce();
    });
    engine.gather("", 1);
    MUST(cuStreamWaitEvent(engine.stream, pair.event, 0));
    pair.read();
    pair.finish();
  });
  starts.expect_captured();
  starts.expect_stages("restored,restored | restored,restored");
}

}  // namespace
}  // namespace medusa::testing
