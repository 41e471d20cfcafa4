// The program that medusa-bench starts, with Medusa or without.
#include "benchmarks/start.hpp"

#include <dlfcn.h>
#include <medusa/medusa.h>

#include <array>
#include <map>

#include "benchmarks/clock.hpp"
#include "benchmarks/program_main.hpp"

namespace medusa::bench {

void report(std::string_view name, double value) { fmt::print("{} {}\n", name, value); }

namespace {

// The library path can lead to the emulator unasked, so the driver is asked what it is.
void describe_device(const start&) {
  std::array<char, 256> name{};
  BENCH_CUDA(cuDeviceGetName, name.data(), name.size(), 0);
  const bool emulated = dlsym(RTLD_DEFAULT, "medusa_emulator_call_count") != nullptr;
  fmt::print("{}", emulated ? "emulated" : fmt::format("measured on {}", name.data()));
}

void run(const std::vector<std::string>& words) {
  const std::map<std::string, void (*)(const start&)> tasks{{"device", describe_device},
                                                            {"capture", time_capture},
                                                            {"compare", measure_comparison_memory},
                                                            {"floor", time_floor},
                                                            {"first-launch", time_first_launch},
                                                            {"all-built", time_all_built},
                                                            {"replay", time_replay},
                                                            {"latency", time_latency_while_building},
                                                            {"bare-allocate", time_bare_allocations},
                                                            {"allocate", time_allocations},
                                                            {"device-memory", measure_device_memory},
                                                            {"launch-routes", count_hooked_launches}};
  if (words.size() != 7 || !tasks.contains(words[1]))
    fail("usage: bench_start TASK GRAPHS NODES TOPOLOGIES STAGE_EACH AMOUNT");
  const workload work{std::stoi(words[2]), std::stoi(words[3]), std::stoi(words[4]), words[5] == "1"};
  if (work.topologies < 1 || work.topologies > std::min(work.graphs, work.nodes))
    fail("TOPOLOGIES must be at least 1, and at most GRAPHS and NODES");

  medusa_set_config("workload", fmt::format("{} {} {} {}", words[2], words[3], words[4], words[5]).c_str());
  CUstream stream = open_gpu();
  const model engine(work);
  BENCH_CUDA(cuCtxSynchronize);
  tasks.at(words[1])({work, engine, stream, std::stod(words[6])});
  if (words[1] != "device") report("ended", now());
}

}  // namespace
}  // namespace medusa::bench

int main(int count, char** arguments) {
  return medusa::bench::program_main(count, arguments, medusa::bench::run);
}
