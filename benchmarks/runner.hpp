// Starts the programs that the experiments time. A program that fails is a medusa::error.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "benchmarks/workload.hpp"

namespace medusa::bench {

using command = std::vector<std::string>;

// What bench_start reported, and "peak_bytes": the resident memory of the largest process.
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
  // Adds "writing": the time from the program's end until the archive is published.
  [[nodiscard]] readings capture(const workload& work);
  // A capture with its checking start, for so many MiB of weights. The readings are that start's.
  [[nodiscard]] readings compared(double mebibytes) const;
  [[nodiscard]] std::string capture_sample_engine(const command& options) const;

  // A program with no stages: without Medusa, and under `medusa run`, which adds the graphs "prepared".
  [[nodiscard]] std::pair<readings, readings> unstaged(const workload& work, bool has_garbage) const;

  // It is captured at the first use.
  [[nodiscard]] std::string archive_of(const workload& work);
  // "bytes" of graph data, and "nodes".
  [[nodiscard]] readings graph_data(const std::string& path) const;

  // The path is relative to the build tree or bundle.
  [[nodiscard]] double time_true(const char* preload, const std::string& archive) const;

 private:
  struct outcome {
    std::string out;
    double peak_bytes = 0;
  };
  [[nodiscard]] outcome run(const command& words) const;
  [[nodiscard]] readings read(const command& words) const;

  std::string folder_;
  std::map<workload, std::string> archives_;
};

}  // namespace medusa::bench
