// One start of the made-up engine, and the things that it can time. Each prints lines of "name number".
#pragma once

#include <string_view>

#include "benchmarks/model.hpp"

namespace medusa::bench {

struct start {
  workload work;
  const model& engine;
  CUstream stream = nullptr;
  double amount = 0;  // its meaning depends on the task
};

void report(std::string_view name, double value);

// Opens and closes every stage, and fails unless all are restored. Returns the time that it took.
double restore_stages(const start& self);

// The tasks, grouped by how the program is started. With or without Medusa:
void time_capture(const start& self);
// Without Medusa:
void time_floor(const start& self);
void time_bare_allocations(const start& self);  // `amount` of them
// Under `medusa capture`:
void measure_comparison_memory(const start& self);  // for `amount` MiB of weights
// Under `medusa run`:
void time_first_launch(const start& self);
void time_all_built(const start& self);
void time_replay(const start& self);                  // `amount` times
void time_latency_while_building(const start& self);  // for `amount` seconds
void time_allocations(const start& self);             // `amount` of them
void measure_device_memory(const start& self);        // for `amount` allocations
void count_hooked_launches(const start& self);

}  // namespace medusa::bench
