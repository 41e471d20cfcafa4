#include "benchmarks/experiments.hpp"

#include <fmt/core.h>

#include "benchmarks/clock.hpp"

namespace medusa::bench {
namespace {

using rows = std::vector<row>;

struct sizes {
  workload paper{35, 457, 5};
  workload few{16, 1000, 16};
  workload many{256, 1000, 20};
  workload tenfold{2560, 1000, 20};
  workload staged{1700, 14, 1, true};
  int engine_layers = 50;  // which gives its graphs 457 nodes
  int allocations = 10'000;
  int samples = 200;
  int weights_mebibytes = 300;  // enough for digests on the device
  // The smaller side of each growth benchmark.
  int stages = 500;
  int buffers = 4'000;
  int rows = 40'000;
  int value_bytes = 4'000'000;
};

constexpr sizes quick_sizes{{3, 20, 2}, {2, 20, 2}, {4, 20, 2}, {40, 20, 2}, {5, 14, 1, true}, 1, 50, 3, 2,
                            2,          20,         10,         400};
constexpr workload tiny{1, 14, 1};

rows first_launch(runner& starts, const sizes& size) {
  const double few = starts.restored("first-launch", size.few).at("blocked");
  const double many = starts.restored("first-launch", size.many).at("blocked");
  return {{fmt::format("blocked until the first launch, {} graphs / {}", size.many.graphs, size.few.graphs),
           many, few, 1.5},
          {fmt::format("blocked until the first launch, {} graphs / 100 ms", size.many.graphs), many, 0.1, 1,
           unit::seconds, judged::on_a_gpu}};
}

rows nccl_first_launch(runner& starts, const sizes& size) {
  const double blocked = starts.on_ranks("nccl", 2, size.many).at("blocked");
  const std::string what = fmt::format("blocked, {} graphs with NCCL / ", size.many.graphs);
  return {{what + "without", blocked, starts.on_ranks("plain", 2, size.many).at("blocked"), 1.2},
          {what + "its calls alone", blocked, starts.on_ranks("calls", 2, size.many).at("calls"), 0,
           unit::seconds, judged::never}};
}

// NCCL's own work grows with the number of ranks, so the second row leaves that out.
rows nccl_ranks(runner& starts, const sizes& size) {
  const auto time_of = [&](const char* mode, int ranks) {
    return starts.on_ranks(mode, ranks, size.paper).at("processor_each");
  };
  const double eight = time_of("nccl", 8);
  const double two = time_of("nccl", 2);
  return {{"processor time for each of 8 ranks / of 2", eight, two, 1.2},
          {"the same, less NCCL's extra time for 8 ranks",
           eight - (time_of("calls", 8) - time_of("calls", 2)), two, 0, unit::seconds, judged::never, true}};
}

rows all_built(runner& starts, const workload& work, bool is_a_gpu_target) {
  const readings restored = starts.restored("all-built", work);
  const double floor = starts.without_medusa("floor", work).at("built");
  const double capturing = starts.without_medusa("capture", work).at("capturing");
  const std::string all = fmt::format("all {} graphs built", work.graphs);
  rows found{
      {all + " / the floor", restored.at("built"), floor, 1.2},
      {all + " / capture with no warm-up", restored.at("built"), capturing, 0, unit::seconds, judged::never}};
  if (is_a_gpu_target)
    found.push_back(
        {all + " / the floor, on a GPU", restored.at("built"), floor, 1.2, unit::seconds, judged::on_a_gpu});
  if (work.stage_each)
    found.push_back({fmt::format("blocked in {} stages / the floor", work.graphs), restored.at("in_stages"),
                     floor, 0.25});
  return found;
}

double archiving_time(const readings& capture) { return capture.at("recording") + capture.at("ending"); }

rows scaling(runner& starts, const sizes& size) {
  const readings small_capture = starts.capture(size.many);
  const readings large_capture = starts.capture(size.tenfold);
  const readings small = starts.restored("all-built", size.many);
  const readings large = starts.restored("all-built", size.tenfold);
  const auto time_of = [](const readings& capture) {
    return capture.at("capturing") + archiving_time(capture);
  };
  const std::string graphs = fmt::format(", {} graphs / {}", size.tenfold.graphs, size.many.graphs);
  return {
      {"time of capture" + graphs, time_of(large_capture), time_of(small_capture), 11},
      {"peak memory of capture" + graphs, large_capture.at("peak_bytes"), small_capture.at("peak_bytes"), 11,
       unit::bytes},
      {"time of restore" + graphs, large.at("built"), small.at("built"), 11},
      {"peak memory of restore" + graphs, large.at("peak_bytes"), small.at("peak_bytes"), 11, unit::bytes}};
}

rows growth(const runner& starts, const std::string& quantity, int amount) {
  const auto [small_capture, small_restore] = starts.growth(quantity, amount);
  const auto [large_capture, large_restore] = starts.growth(quantity, 10 * amount);
  const auto ratio = [&](const char* what, const readings& large, const readings& small, unit of) {
    const char* reading = of == unit::bytes ? "peak_bytes" : "processor_seconds";
    return row{fmt::format("{}, {} {} / {}", what, 10 * amount, quantity, amount), large.at(reading),
               small.at(reading), 12, of};
  };
  return {ratio("time of capture", large_capture, small_capture, unit::seconds),
          ratio("peak memory of capture", large_capture, small_capture, unit::bytes),
          ratio("time of restore", large_restore, small_restore, unit::seconds),
          ratio("peak memory of restore", large_restore, small_restore, unit::bytes)};
}

rows archive_size(const runner& starts, const std::string& archive, const char* graphs) {
  const readings data = starts.graph_data(archive);
  return {{fmt::format("bytes of graph data / nodes, {}", graphs), data.at("bytes"), data.at("nodes"), 16,
           unit::count}};
}

// Batch sizes 1 to 35, since the emulator takes minutes to warm up larger ones.
std::string sample_engine_archive(const runner& starts, const sizes& size) {
  std::string batch_sizes = "1";
  for (int batch = 2; batch <= size.paper.graphs; ++batch) batch_sizes += fmt::format(",{}", batch);
  return starts.capture_sample_engine({"--layers", std::to_string(size.engine_layers), "--width", "64",
                                       "--batch-sizes", batch_sizes, "--profile-tokens", "16", "--context",
                                       "32", "--prompt", "a", "--max-tokens", "1"});
}

// A process takes time to exit without Medusa too.
rows archiving(runner& starts, const workload& work) {
  const readings with_medusa = starts.capture(work);
  const readings without = starts.without_medusa("capture", work);
  return {{.what = fmt::format("analysing and writing {} graphs / capturing them", work.graphs),
           .measured = archiving_time(with_medusa),
           .baseline = without.at("capturing"),
           .limit = 3,
           .overhead = std::min(without.at("ending"), with_medusa.at("ending"))}};
}

rows unstaged(runner& starts, const sizes& size) {
  rows found;
  for (const bool has_garbage : {false, true}) {
    const auto [normal, prepared] = starts.unstaged(size.paper, has_garbage);
    const auto add = [&](const char* what, double measured, double baseline, unit of) {
      found.push_back({fmt::format("{}{}", has_garbage ? "with garbage, " : "", what), measured, baseline, 0,
                       of, judged::never});
    };
    add("graphs that were prepared / all", prepared.at("prepared"), size.paper.graphs, unit::count);
    add("instantiating / without Medusa", prepared.at("instantiating"), normal.at("instantiating"),
        unit::seconds);
    add("all of capture / without Medusa", prepared.at("whole"), normal.at("whole"), unit::seconds);
  }
  return found;
}

rows launch_cost(runner& starts, const sizes&) {
  const readings found = starts.restored("launch-routes", tiny);
  return {{"routes to a launch that are hooked / all routes", found.at("hooked"), found.at("routes"), 0,
           unit::count}};
}

rows allocation(runner& starts, const sizes& size) {
  return {{"allocate and free / the bare VMM calls",
           starts.restored("allocate", tiny, size.allocations).at("pair"),
           starts.without_medusa("bare-allocate", tiny, size.allocations).at("pair"), 1.2}};
}

rows device_memory(runner& starts, const sizes& size) {
  const readings found = starts.restored("device-memory", tiny, size.allocations);
  return {{fmt::format("device memory of {} allocations / their aligned sizes", size.allocations),
           found.at("used"), found.at("aligned"), 1.02, unit::bytes}};
}

rows comparison_memory(runner& starts, const sizes& size) {
  const int small = size.weights_mebibytes;
  return {{fmt::format("host memory of the comparison, {} MiB of weights / {}", 4 * small, small),
           starts.compared(4 * small).at("private_bytes"), starts.compared(small).at("private_bytes"), 1.1,
           unit::bytes}};
}

rows preload(runner& starts, const sizes& size) {
  const std::string archive = starts.archive_of(tiny);
  std::vector<double> with_medusa;
  std::vector<double> with_nothing;
  for (int i = 0; i < size.samples; ++i) {
    with_medusa.push_back(starts.time_true("lib/libmedusa.so", archive));
    with_nothing.push_back(starts.time_true("libexec/tests/libbench_empty.so", archive));
  }
  return {{"/bin/true under the preload / under an empty one", median(with_medusa), median(with_nothing), 1.2,
           unit::seconds, judged::anywhere, true}};
}

rows replay(runner& starts, const sizes& size) {
  const readings found = starts.restored("replay", size.many, size.samples);
  return {{"replay of a restored graph / of a captured one", found.at("restored"), found.at("captured"),
           1.005, unit::seconds, judged::on_a_gpu, true}};
}

// The background thread is busy for at least as long as the floor takes.
rows latency(runner& starts, const sizes& size) {
  const readings found =
      starts.restored("latency", size.many, starts.without_medusa("floor", size.many).at("built"));
  return {{"p99 of a graph's latency while others build / afterwards", found.at("building"), found.at("idle"),
           1.1, unit::seconds, judged::on_a_gpu, true}};
}

}  // namespace

std::vector<experiment> all_experiments(bool quick) {
  const sizes size = quick ? quick_sizes : sizes{};
  const auto sized = [&](rows (*run)(runner&, const sizes&)) {
    return [=](runner& starts) { return run(starts, size); };
  };
  const auto building = [](const workload& work, bool is_a_gpu_target = false) {
    return [=](runner& starts) { return all_built(starts, work, is_a_gpu_target); };
  };
  const auto saving = [](const workload& work) {
    return [=](runner& starts) { return archiving(starts, work); };
  };
  const auto growing = [](const char* quantity, int amount) {
    return [=](runner& starts) { return growth(starts, quantity, amount); };
  };
  return {
      {"first_launch", sized(first_launch)},
      {"nccl_launch", sized(nccl_first_launch)},
      {"nccl_ranks", sized(nccl_ranks)},
      {"built_35", building(size.paper)},
      {"built_256", building(size.many, true)},
      {"built_1700", building(size.staged)},
      {"replay", sized(replay)},
      {"latency", sized(latency)},
      {"size_synthetic",
       [=](runner& starts) { return archive_size(starts, starts.archive_of(size.paper), "with garbage"); },
       false},
      {"size_engine",
       [=](runner& starts) {
         return archive_size(starts, sample_engine_archive(starts, size), "sample engine");
       },
       false},
      {"archiving_35", saving(size.paper)},
      {"no_medusa_calls", sized(unstaged)},
      {"launch_cost", sized(launch_cost), false},
      {"allocation", sized(allocation)},
      {"device_memory", sized(device_memory), false},
      {"comparison_memory", sized(comparison_memory), false},
      {"preload", sized(preload)},
      {"archiving_256", saving(size.many)},
      {"archiving_1700", saving(size.staged)},
      {"growth_stages", growing("stages", size.stages)},
      {"growth_buffers", growing("buffers", size.buffers)},
      {"growth_rows", growing("rows", size.rows)},
      {"growth_value", growing("value bytes", size.value_bytes)},
      {"tenfold_built", building(size.tenfold)},
      {"tenfold_scaling", sized(scaling)},
  };
}

}  // namespace medusa::bench
