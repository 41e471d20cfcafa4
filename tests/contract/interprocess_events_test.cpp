// Events that processes share. The test's own process exports, and its child imports.

#include <cstring>
#include <iostream>

#include "tests/contract/fixture.hpp"

namespace medusa::testing {
namespace {

constexpr unsigned interprocess = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING;

class InterprocessEvents : public driver_test {
 protected:
  void SetUp() override {
    driver_test::SetUp();
    if (attribute(CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED) == 0) GTEST_SKIP() << "The GPU has no IPC events.";
  }

  // Returns the environment for a child, in which `import_all` opens the event and the test's word.
  environment export_all(CUevent event) {
    handles exported{};
    OK(cuIpcGetEventHandle(&exported.event, event));
    word = allocate(4 * mebibyte);
    write(word, 0);
    OK(cuIpcGetMemHandle(&exported.memory, word));
    write_file(folder_ / "handles", {reinterpret_cast<const char*>(&exported), sizeof exported});
    return {{"HANDLE_FILE", folder_ / "handles"}};
  }

  CUevent import_all() {
    handles exported{};
    read_file(std::getenv("HANDLE_FILE")).copy(reinterpret_cast<char*>(&exported), sizeof exported);
    OK(cuIpcOpenMemHandle(&word, exported.memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    CUevent opened = nullptr;
    OK(cuIpcOpenEventHandle(&opened, exported.event));
    at_end([opened] { cuEventDestroy(opened); });
    return opened;
  }

  // The child's part. `submit` queues work that waits for the event, and then appends a 2.
  void wait_and_append(CUevent event, const std::function<void()>& submit) {
    EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
    submit();
    EXPECT_EQ(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
    std::cout << "waiting\n" << std::flush;
    OK(cuEventSynchronize(event));
    EXPECT_EQ(read(word), 42U);
  }

  // The parent's part. `submit` queues work that appends a 4, and then records the event.
  void append_and_record(const environment& for_child, const std::function<void()>& submit) {
    gate held(stream, 120);
    submit();
    process child(child_command(), child_environment(for_child));
    child.wait_for_output("waiting", 120);
    held.open();
    expect_passed(child.wait());
    EXPECT_EQ(read(word), 42U);
  }

 private:
  struct handles {
    CUipcEventHandle event;
    CUipcMemHandle memory;
  };
  temporary_folder folder_;
};

TEST_F(InterprocessEvents, OnlyAnEventWithBothFlagsHasAHandle) {
  CUevent timed = nullptr;
  EXPECT_EQ(cuEventCreate(&timed, CU_EVENT_INTERPROCESS), CUDA_ERROR_INVALID_VALUE);
  CUipcEventHandle handle{};
  const CUresult status = cuIpcGetEventHandle(&handle, make_event());
  observe("exporting an event without CU_EVENT_INTERPROCESS", status);
  EXPECT_NE(status, CUDA_SUCCESS);
}

TEST_F(InterprocessEvents, AHandleIsNotForItsOwnProcess) {
  CUevent event = make_event(interprocess);
  CUipcEventHandle first{};
  CUipcEventHandle second{};
  OK(cuIpcGetEventHandle(&first, event));
  OK(cuIpcGetEventHandle(&second, event));
  observe("an event's IPC handle is stable", std::memcmp(&first, &second, sizeof first) == 0 ? "yes" : "no");
  CUevent opened = nullptr;
  const CUresult status = cuIpcOpenEventHandle(&opened, first);
  observe("opening one's own IPC event", status);
  EXPECT_NE(status, CUDA_SUCCESS);
  EXPECT_NE(cuIpcOpenEventHandle(&opened, CUipcEventHandle{}), CUDA_SUCCESS);
}

TEST_F(InterprocessEvents, ALaunchCannotSignalOne) {
  if (attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) < 9)
    GTEST_SKIP() << "It needs compute capability 9.0.";
  CUlaunchAttribute signal{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT};
  signal.value.programmaticEvent.event = make_event();
  OK(launch_with(store, {signal}));
  signal.value.programmaticEvent.event = make_event(interprocess);
  EXPECT_NE(launch_with(store, {signal}), CUDA_SUCCESS);
}

TEST_F(InterprocessEvents, AStreamWaitsForAnotherProcess) {
  if (is_child()) {
    CUevent event = import_all();
    return wait_and_append(event, [&] {
      OK(cuStreamWaitEvent(stream, event, 0));
      OK(launch(append, word, 2));
    });
  }
  CUevent event = make_event(interprocess);
  append_and_record(export_all(event), [&] {
    OK(launch(append, word, 4));
    OK(cuEventRecord(event, stream));
  });
}

// cuda.h puts no limit on the events of nodes. Medusa saves a graph with an interprocess event that is bound.
TEST_F(InterprocessEvents, AGraphWaitsForAGraphOfAnotherProcess) {
  if (is_child()) {
    CUevent event = import_all();
    CUgraphExec exec = instantiate(capture([&] {
      OK(cuStreamWaitEvent(stream, event, CU_EVENT_WAIT_EXTERNAL));
      OK(launch(append, word, 2));
    }));
    return wait_and_append(event, [&] { OK(cuGraphLaunch(exec, stream)); });
  }
  CUevent event = make_event(interprocess);
  const environment for_child = export_all(event);
  CUgraphExec exec = instantiate(capture([&] {
    OK(launch(append, word, 4));
    OK(cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_EXTERNAL));
  }));
  append_and_record(for_child, [&] { OK(cuGraphLaunch(exec, stream)); });
}

TEST_F(InterprocessEvents, TheImporterCanRecordTooAndGetsNoTiming) {
  if (is_child()) {
    CUevent event = import_all();
    OK(cuEventQuery(event));
    const gate held(stream, 0.3);
    OK(launch(append, word, 7));
    OK(cuEventRecord(event, stream));
    std::cout << "recorded\n" << std::flush;
    OK(cuEventSynchronize(event));
    float milliseconds = 0;
    EXPECT_EQ(cuEventElapsedTime(&milliseconds, event, event), CUDA_ERROR_INVALID_HANDLE);
    CUipcEventHandle handle{};
    observe("exporting an imported event", cuIpcGetEventHandle(&handle, event));
    return;
  }
  CUevent event = make_event(interprocess);
  process child(child_command(), child_environment(export_all(event)));
  child.wait_for_output("recorded", 120);
  OK(cuStreamWaitEvent(stream, event, 0));
  EXPECT_EQ(read(word), 7U);
  expect_passed(child.wait());
}

}  // namespace
}  // namespace medusa::testing
