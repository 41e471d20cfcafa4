// medusa-bench: runs the experiments under Google Benchmark, and prints each figure beside its target.
#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <cstdio>
#include <cstring>

#include "benchmarks/clock.hpp"
#include "benchmarks/experiments.hpp"

namespace medusa::bench {
namespace {

constexpr const char* columns = "{:<16} {:<57} {:>9} {:>9} {:>7} {:>7} {:>7}  {}\n";

std::string amount_text(double amount, unit of) {
  if (of == unit::count) return fmt::format("{:.0f}", amount);
  if (of == unit::bytes) return fmt::format("{:.0f} MiB", amount / (1 << 20));
  if (amount < 1e-3) return fmt::format("{:.1f} us", amount * 1e6);
  return amount < 1 ? fmt::format("{:.1f} ms", amount * 1e3) : fmt::format("{:.2f} s", amount);
}

double figure_of(const row& one) { return (one.measured - one.overhead) / one.baseline; }

class table final : public benchmark::BenchmarkReporter {
 public:
  explicit table(std::string label) : label_(std::move(label)) {}

  void measure(const experiment& chosen, runner& starts, benchmark::State& state) {
    state.SetLabel(label_);
    while (state.KeepRunning()) {
      // This shows progress, since the rows are printed only after the last repetition.
      std::fprintf(stderr, "-- %s\n", chosen.name.c_str());
      try {
        const double began = now();
        const std::vector<row>& found = repetitions_[chosen.name].emplace_back(chosen.run(starts));
        state.SetIterationTime(now() - began);
        for (const row& one : found) state.counters[one.what] = figure_of(one);
      } catch (const std::exception& failure) {
        std::fprintf(stderr, "error: %s: %s\n", chosen.name.c_str(), failure.what());
        state.SkipWithError(failure.what());
        has_failed_ = true;
      }
    }
  }

  bool ReportContext(const Context& context) override {
    fmt::print("Every figure is {}. The host has {} cores.\n", label_, context.cpu_info.num_cpus);
    if (is_emulated()) fmt::print("No GPU was used, and emulated times say nothing about one.\n");
    fmt::print(columns, "experiment", "measured / baseline", "measured", "baseline", "figure", "median",
               "at most", "verdict");
    return true;
  }

  void ReportRuns(const std::vector<Run>& runs) override {
    const auto done = repetitions_.extract(runs.front().run_name.function_name);
    if (done.empty() || done.mapped().empty()) return;
    for (std::size_t i = 0; i < done.mapped().front().size(); ++i) print_row(done.key(), done.mapped(), i);
    std::fflush(stdout);
  }

  [[nodiscard]] bool has_failed() const { return has_failed_; }

 private:
  [[nodiscard]] bool is_emulated() const { return label_ == "emulated"; }

  // Other work on the machine only ever adds time, so the figure takes the least of each side. The median of
  // the repetitions' own ratios stands beside it, and a gap between the two means noise.
  void print_row(const std::string& name, const std::vector<std::vector<row>>& repetitions,
                 std::size_t index) const {
    row best = repetitions.front()[index];
    std::vector<double> ratios;
    for (const std::vector<row>& found : repetitions) {
      best.measured = std::min(best.measured, found[index].measured);
      best.baseline = std::min(best.baseline, found[index].baseline);
      best.overhead = std::min(best.overhead, found[index].overhead);
      ratios.push_back(figure_of(found[index]));
    }
    for (const std::vector<row>& found : repetitions) {
      const row& one = found[index];
      if (one.is_paired && figure_of(one) == median(ratios)) best = one;
    }
    const double figure = figure_of(best);
    const char* verdict = figure <= best.limit ? "met" : "MISSED";
    if (best.where == judged::on_a_gpu && is_emulated()) verdict = "needs a GPU";
    if (best.where == judged::never) verdict = "no target";
    fmt::print(columns, name, best.what, amount_text(best.measured - best.overhead, best.of),
               amount_text(best.baseline, best.of), fmt::format("{:.3f}", figure),
               fmt::format("{:.3f}", median(ratios)),
               best.where == judged::never ? "" : fmt::format("{}", best.limit),
               fmt::format("{} ({})", verdict, label_));
  }

  std::string label_;
  std::map<std::string, std::vector<std::vector<row>>> repetitions_;
  bool has_failed_ = false;
};

int run(std::vector<char*> words) {
  const bool quick =
      std::erase_if(words, [](const char* word) { return std::strcmp(word, "--quick") == 0; }) != 0;
  std::string repetitions = quick ? "--benchmark_repetitions=1" : "--benchmark_repetitions=5";
  words.insert(words.begin() + 1, repetitions.data());
  int count = static_cast<int>(words.size());
  benchmark::Initialize(&count, words.data());
  if (benchmark::ReportUnrecognizedArguments(count, words.data())) return 2;

  // The executable graphs of the largest workload take 8 GB.
  setenv("MEDUSA_EMULATOR_MEMORY", "80G", 0);
  runner starts;
  table results(starts.label());
  for (const experiment& one : all_experiments(quick)) {
    const auto measure = [&, one](benchmark::State& state) { results.measure(one, starts, state); };
    auto* added = benchmark::RegisterBenchmark(one.name.c_str(), measure)->Iterations(1)->UseManualTime();
    if (!one.is_timed) added->Repetitions(1);
  }
  if (quick) fmt::print("The workloads are shrunk, so these figures only show that the benchmarks run.\n");
  return benchmark::RunSpecifiedBenchmarks(&results) == 0 || results.has_failed() ? 1 : 0;
}

}  // namespace
}  // namespace medusa::bench

int main(int count, char** arguments) {
  try {
    return medusa::bench::run({arguments, arguments + count});
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "error: %s\n", failure.what());
    return 1;
  }
}
