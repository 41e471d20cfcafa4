// Starts the programs that the experiments time. If a program fails, the runner throws a medusa::error.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "benchmarks/workload.hpp"

namespace medusa::bench {

using command = std::vector<std::string>;

// The numbers that a timed program printed, by name. The runner adds "peak_bytes", the resident memory of the
// largest process, and "ending", the seconds from the program's end until the whole command had ended.
using readings = std::map<std::string, double>;

class runner {
 public:
  runner();
  ~runner();
  runner(const runner&) = delete;
  runner& operator=(const runner&) = delete;

  // "emulated", or "measured on" and the GPU's name.
  [[nodiscard]] std::string label() const;

  [[nodiscard]] readings without_medusa(const char* task, const workload& work, double amount = 0) const;
  [[nodiscard]] readings restored(const char* task, const workload& work, double amount = 0);
  // Runs `medusa capture --no-check`.
  [[nodiscard]] readings capture(const workload& work);
  // Runs a capture with its checking start, for this many MiB of weights. The readings are that start's.
  [[nodiscard]] readings compared(double mebibytes) const;
  [[nodiscard]] std::string capture_sample_engine(const command& options) const;

  // Runs bench_growth_start under `medusa capture`, with its comparison, and then under `medusa run`. Both
  // readings have only "peak_bytes" and "processor_seconds", which is the sum over all processes.
  [[nodiscard]] std::pair<readings, readings> growth(const std::string& quantity, int amount) const;

  // Runs a program with no stages, first without Medusa and then under `medusa run`. The second readings
  // count the graphs that were "prepared".
  [[nodiscard]] std::pair<readings, readings> unstaged(const workload& work, bool has_garbage) const;

  // Runs bench_ranks_start in one of its modes. "calls" runs without Medusa, and the others are restored.
  [[nodiscard]] readings on_ranks(const std::string& mode, int ranks, const workload& work) const;

  // Returns the path of the workload's archive, which is captured at its first use.
  [[nodiscard]] std::string archive_of(const workload& work);
  // Returns an archive's "bytes" of graph data, and its "nodes".
  [[nodiscard]] readings graph_data(const std::string& path) const;

  // Times /bin/true under a preload, whose path is relative to the build tree or bundle.
  [[nodiscard]] double time_true(const char* preload, const std::string& archive) const;

 private:
  struct outcome {
    std::string out;
    double peak_bytes = 0;
    double processor_seconds = 0;
  };
  [[nodiscard]] outcome run(const command& words) const;
  [[nodiscard]] readings read(const command& words) const;

  std::string folder_;
  std::map<workload, std::string> archives_;
};

}  // namespace medusa::bench
