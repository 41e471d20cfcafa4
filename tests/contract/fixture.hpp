// What tests of the driver share. It works on the emulator and on a GPU alike.
#pragma once

#include <cuda.h>
#include <gtest/gtest.h>
#include <semaphore.h>

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "self_test/workbench.hpp"
#include "tests/contract/observations.hpp"
#include "tests/support/process.hpp"

extern "C" const unsigned char contract_fatbin[];
extern "C" const unsigned long long contract_fatbin_size;
extern "C" const unsigned char contract_ptx[];

// Makes GoogleTest print statuses by name.
void PrintTo(CUresult status, std::ostream* stream);

// Ends the test if the call fails. It throws, so it works in helpers too.
#define OK(call) ::medusa::testing::require_success(call, #call, __FILE__, __LINE__)

// Runs the rest of the test in a new process, with these changes to its environment.
#define IN_OWN_PROCESS(...)                                                              \
  if (!::medusa::testing::is_child()) {                                                  \
    ::medusa::testing::expect_child_passes(::medusa::testing::environment{__VA_ARGS__}); \
    return;                                                                              \
  }

namespace medusa::testing {

constexpr std::size_t mebibyte = 1 << 20;

void require_success(CUresult status, const char* call, const char* file, int line);

// A child is this program, running only the current test.
[[nodiscard]] bool is_child();
[[nodiscard]] command child_command();
[[nodiscard]] environment child_environment(environment changes);
[[nodiscard]] outcome run_child(const environment& changes = {});
void expect_passed(const outcome& result);
void expect_child_passes(const environment& changes = {});

// Runs the function on a new thread that has this thread's context, and waits for it.
void on_other_thread(const std::function<void()>& body);

// Holds back a stream's later work until it is opened. It opens itself after `seconds`, so that a call
// which waits for the stream against expectation fails a check and does not hang.
class gate {
 public:
  explicit gate(CUstream stream, double seconds = 20);
  ~gate();
  gate(const gate&) = delete;
  gate& operator=(const gate&) = delete;

  void open() { sem_post(&opened_); }
  [[nodiscard]] bool passed() const { return passed_; }

 private:
  CUstream stream_;
  double seconds_;
  sem_t opened_{};
  std::atomic<bool> passed_ = false;
};

using self_test::word_arguments;

// Device 0's primary context is current, with kernels.cu loaded, a non-blocking stream and a zeroed
// word. What the workbench's helpers make is destroyed after the test.
class driver_test : public ::testing::Test, public self_test::workbench {
 protected:
  void SetUp() override { set_up(contract_fatbin); }
  void TearDown() override { tear_down(); }
};

}  // namespace medusa::testing
