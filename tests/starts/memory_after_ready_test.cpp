// After medusa_ready, Medusa gives back the host memory of what it read.

#include <malloc.h>

#include "tests/starts/unstaged.hpp"

namespace medusa::testing {
namespace {

constexpr std::size_t cache_bytes = 8 << 20;

// Sanitizers have a heap of their own. Under them, the tests check only that nothing is used after its
// release.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool can_measure_heap = false;
#else
constexpr bool can_measure_heap = true;
#endif

std::size_t heap_in_use() {
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

std::string_view value(const char* key) {
  const void* data = nullptr;
  std::size_t bytes = 0;
  MUST(medusa_get_value(key, &data, &bytes));
  return {static_cast<const char*>(data), bytes};
}

TEST(after_ready, large_values_are_dropped_unless_handed_out_and_can_be_read_again) {
  unstaged_scenario starts([](program& engine) {
    engine.start();
    engine.buffer(1);
    std::string expected(8192, 'v');
    const CUdeviceptr global = engine.global("device_words");
    std::memcpy(expected.data(), &global, sizeof global);  // a restore has to patch it
    const std::size_t before = heap_in_use();
    const bool is_restored = engine.stage("caches", [&] {
      const std::string cache(cache_bytes, 'c');
      MUST(medusa_put_condition("cache", cache.data(), cache.size()));
      for (const char* key : {"early", "late"}) MUST(medusa_put_value(key, expected.data(), expected.size()));
    });
    const std::string_view early = is_restored ? value("early") : "";
    MUST(medusa_ready());
    engine.print("ready");
    if (!is_run()) return;
    await(1, "host memory released");
    await(1, "decode stages and images");
    if (can_measure_heap) MUST_HOLD(heap_in_use() < before + cache_bytes / 4);
    MUST_HOLD(early == expected && value("early").data() == early.data());
    MUST_HOLD(value("late") == expected && value("cache") == std::string(cache_bytes, 'c'));
  });
  starts.expect_restored();
}

TEST(after_ready, records_are_dropped_and_graphs_can_still_be_copied_and_withdrawn) {
  constexpr int stages = 100;
  unstaged_scenario starts([](program& engine) {
    engine.start();
    // Each stage's record lists all these buffers, in some 200 bytes each.
    std::vector<CUdeviceptr> table(300);
    for (CUdeviceptr& one : table) MUST(cuMemAlloc(&one, 64));
    const CUdeviceptr out = engine.buffer(1);
    for (int number = 0; number < stages; ++number) {
      engine.stage("piece", [&] {
        const std::string key = std::to_string(number);
        engine.put(key, [&] { engine.mix(out, out, number); });
        MUST(medusa_put_value(("table " + key).c_str(), table.data(), table.size() * sizeof table[0]));
      });
    }
    const std::size_t before = heap_in_use();
    MUST(medusa_ready());
    await(1, "host memory released");
    if (is_run() && can_measure_heap) MUST_HOLD(heap_in_use() + stages * table.size() * 100 < before);
    engine.run("7");
    engine.show(out);
    MUST(cuDevicePrimaryCtxReset(0));
    CUgraphExec exec = nullptr;
    MUST_HOLD(medusa_get_graph("7", &exec) == MEDUSA_NOT_FOUND);
  });
  starts.options = {"--no-check"};
  starts.expect_captured();
  starts.options.clear();
  std::string all = "restored";
  for (int number = 1; number < stages; ++number) all += ",restored";
  starts.expect_stages(all);
}

}  // namespace
}  // namespace medusa::testing
