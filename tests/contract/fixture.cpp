#include "tests/contract/fixture.hpp"

#include <cerrno>
#include <cmath>
#include <filesystem>
#include <thread>

void PrintTo(CUresult status, std::ostream* stream) { *stream << medusa::self_test::status_name(status); }

namespace medusa::testing {
namespace {

constexpr const char* child_variable = "MEDUSA_TEST_CHILD";

}  // namespace

void require_success(CUresult status, const char* call, const char* file, int line) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + ": " + call + " returned " +
                           ::testing::PrintToString(status));
}

bool is_child() { return std::getenv(child_variable) != nullptr; }

command child_command() {
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  return {std::filesystem::read_symlink("/proc/self/exe"),
          "--gtest_filter=" + std::string(test.test_suite_name()) + "." + test.name()};
}

environment child_environment(environment changes) {
  changes[child_variable] = "1";
  for (const char* inherited : {"GTEST_OUTPUT", "GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX"})
    changes[inherited] = std::nullopt;
  return changes;
}

outcome run_child(const environment& changes) { return run(child_command(), child_environment(changes)); }

void expect_child_passes(const environment& changes) { expect_passed(run_child(changes)); }

void expect_passed(const outcome& result) {
  adopt_observations(result.out);
  ASSERT_EQ(result.status, 0) << result;
  if (result.out.find("[  SKIPPED ]") != std::string::npos) GTEST_SKIP() << result.out;
  ASSERT_NE(result.out.find("1 test."), std::string::npos) << "the child ran no test: " << result;
}

void on_other_thread(const std::function<void()>& body) {
  CUcontext current = nullptr;
  OK(cuCtxGetCurrent(&current));
  std::thread([&] {
    try {
      OK(cuCtxSetCurrent(current));
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
  }).join();
}

gate::gate(CUstream stream, double seconds) : stream_(stream), seconds_(seconds) {
  sem_init(&opened_, 0, 0);
  const CUhostFn wait = [](void* data) {
    gate& self = *static_cast<gate*>(data);
    timespec deadline{};
    clock_gettime(CLOCK_REALTIME, &deadline);
    const long nanoseconds = deadline.tv_nsec + std::lround(self.seconds_ * 1e9);
    deadline = {deadline.tv_sec + nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    while (sem_timedwait(&self.opened_, &deadline) != 0 && errno == EINTR) {
    }
    self.passed_ = true;
  };
  OK(cuLaunchHostFunc(stream, wait, this));
}

gate::~gate() {
  open();
  cuStreamSynchronize(stream_);
  sem_destroy(&opened_);
}

}  // namespace medusa::testing
