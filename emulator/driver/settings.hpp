// The MEDUSA_EMULATOR_* variables, read at the first call.
#pragma once

#include <cstdint>
#include <string>

namespace medusa::emulator {

constexpr int max_devices = 16;

// Faults that a test can ask for, to see that they are caught. The first four affect only graphs built node
// by node.
enum class misbehaviour {
  none,
  stale_argument,  // cuGraphKernelNodeSetParams keeps the old arguments
  dropped_node,    // the last node from cuGraphAddKernelNode never runs
  lost_node,       // the same, and the lists of the graph's nodes and edges lack it
  no_memory,       // instantiating a graph with a node from cuGraphAddKernelNode runs out of memory
  hidden_cluster,  // cuGraphKernelNodeGetAttribute refuses to tell a cluster's size
};

// What MEDUSA_EMULATOR_BREAK makes every call of one function do, in place of its work.
enum class breakage { ignore, fail, crash, hang };

struct machine_settings {
  int devices = 1;
  std::string name = "Medusa emulated GPU";
  std::uint64_t memory = std::uint64_t{2} << 30;
  int architecture = 90;  // compute capability times ten
  int driver_version = 13000;
  bool virtual_memory = true;
  bool nvlink = false;  // what NVML says of each pair of devices
  bool untidy = false;  // fresh memory is random, and so is the order of floating-point atomics
  misbehaviour misbehaves = misbehaviour::none;
  std::string broken_function;  // empty if there is none
  breakage broken_how = breakage::ignore;
  std::uint64_t fail_call = 0;
  int call_log = -1;
  bool debug = false;
  std::string problem;  // what is wrong with a variable, which makes cuInit fail
};

[[nodiscard]] const machine_settings& settings();

[[nodiscard]] std::uint64_t random_number();

}  // namespace medusa::emulator
