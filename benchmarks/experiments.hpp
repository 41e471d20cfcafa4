// The experiments, and the targets of their figures. docs/performance.md explains them.
#pragma once

#include <functional>

#include "benchmarks/runner.hpp"

namespace medusa::bench {

enum class unit { seconds, bytes, count };
enum class judged { anywhere, on_a_gpu, never };

// One line of the results. Its figure is (measured - overhead) / baseline.
struct row {
  std::string what;
  double measured = 0;
  double baseline = 0;
  double limit = 0;
  unit of = unit::seconds;
  judged where = judged::anywhere;
  bool is_paired = false;  // a side is comparable only with the other side of the same repetition
  double overhead = 0;     // a part of `measured` that does not count, and that is timed by itself
};

struct experiment {
  std::string name;
  std::function<std::vector<row>(runner&)> run;  // one repetition
  bool is_timed = true;                          // false if every repetition would give the same
};

// `quick` shrinks the workloads until they only show that everything runs.
[[nodiscard]] std::vector<experiment> all_experiments(bool quick);

}  // namespace medusa::bench
