// All that Medusa knows of the running program, whether it records or restores.
#pragma once

#include "runtime/code/modules.hpp"
#include "runtime/declarations.hpp"
#include "runtime/memory/driver_memory.hpp"
#include "runtime/memory/mappings.hpp"
#include "runtime/ranks/collectives.hpp"
#include "runtime/ranks/peers.hpp"

namespace medusa {

struct process_state {
  device_table devices;
  stream_capture_gate captures;
  memory_manager memory{devices, captures};
  mapping_table mappings{memory};
  driver_memory_table driver_memory;
  peer_memory peers{memory};
  module_table modules{devices};
  communicator_table communicators;
  declarations declared;

  [[nodiscard]] machine_record machine() const { return {devices.at(0).model, driver_description()}; }
  // Waits for all work on all GPUs. Throws if a stream capture stays open, and so prevents it.
  // The caller may name a GPU whose context is current, with a relaxed capture mode.
  void settle(std::optional<std::uint32_t> of_stage_id = std::nullopt);
  // A GPU that can read and write these addresses, which lie in the fixed range.
  [[nodiscard]] std::uint32_t device_of(std::uint64_t address);
  // The context is gone, and with it all that it owned.
  void forget_context(std::uint32_t device);
};

[[nodiscard]] std::uint64_t free_memory(CUcontext context);
// For a caller whose context is current, with a relaxed capture mode.
[[nodiscard]] std::uint64_t free_memory();

}  // namespace medusa
