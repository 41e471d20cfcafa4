// When a stage runs normally, Medusa names the true cause, and costs the program little.

#include <sys/mman.h>
#include <sys/resource.h>

#include "tests/starts/scenario.hpp"

namespace medusa::testing {
namespace {

TEST(limits, one_on_the_address_space_is_named_as_the_cause_of_the_miss) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    if (engine.is("limited")) {
      static_cast<void>(engine.global("device_words"));  // so that the emulator has taken its own addresses
      const rlim_t in_use = std::stoull(read_file("/proc/self/statm")) * 4096;
      const rlimit limit{in_use + (4ULL << 30), RLIM_INFINITY};
      MUST(setrlimit(RLIMIT_AS, &limit));
    }
    add_plain_stage(engine);
  });
  starts.expect_captured();
  starts.expect_miss("range_taken", "limit on its address space (ulimit -v)", "limited");
}

TEST(values, of_small_numbers_cost_few_driver_calls_and_may_hold_moving_pointers) {
  ONLY_ON_EMULATOR();
  scenario starts([](program& engine) {
    engine.start();
    engine.buffer(0);
    std::vector<CUdeviceptr> table(20'000);
    for (CUdeviceptr i = 0; i < table.size(); ++i) table[i] = (300 + i % 100) << 32 | i;
    table.push_back(as_address(&table));
    table.push_back(engine.global("device_words"));
    if (engine.is("other numbers")) ++table[15'000];
    const unsigned long long before = call_count("cuPointerGetAttribute");
    engine.stage("runs", [&] {
      MUST(medusa_always_run("it is a test"));
      MUST(medusa_put_value("table", table.data(), table.size() * 8));
    });
    unsigned char resident = 0;
    const bool has_shadow_there = mincore(as_pointer(350ULL << 32), 1, &resident) == 0;  // a sanitizer's
    const unsigned long long most = engine.is("no archive") ? 0 : 1000;
    MUST_HOLD(has_shadow_there || call_count("cuPointerGetAttribute") - before <= most);
    add_plain_stage(engine);
  });
  starts.expect_always_runs("it is a test");
  starts.expect_miss("always_runs,earlier_miss", "put other values", "other numbers");
  std::filesystem::remove(starts.archive);
  EXPECT_EQ(starts.restore("no archive").status, 0);
}

}  // namespace
}  // namespace medusa::testing
