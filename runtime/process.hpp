// All that Medusa knows of the running program, whether it records or restores.
#pragma once

#include "runtime/code/modules.hpp"
#include "runtime/declarations.hpp"
#include "runtime/graphs/node_contexts.hpp"
#include "runtime/memory/driver_memory.hpp"
#include "runtime/memory/mappings.hpp"
#include "runtime/memory/stream_frees.hpp"
#include "runtime/ranks/collectives.hpp"
#include "runtime/ranks/peers.hpp"

namespace medusa {

struct process_state {
  device_table devices;
  stream_capture_gate captures;
  memory_manager memory{devices, captures};
  stream_free_queue stream_frees{memory};
  mapping_table mappings{memory};
  driver_memory_table driver_memory;
  peer_memory peers{memory};
  module_table modules{devices};
  node_context_table node_contexts;
  communicator_table communicators;
  declarations declared;

  [[nodiscard]] machine_record machine() const { return {devices.at(0).model, driver_description()}; }
  // Waits for all work on all GPUs. Throws if a stream capture stays open, because waiting would invalidate
  // it. If a GPU's context is current already, with a relaxed capture mode, naming it saves four driver
  // calls.
  void settle(std::optional<std::uint32_t> current_device = std::nullopt);
  // Returns a GPU that can read and write this address, which lies in the fixed range. Throws if none can.
  [[nodiscard]] std::uint32_t device_of(std::uint64_t address);
  // Call it once a context has been destroyed. It frees or forgets all that the context owned.
  void forget_context(CUcontext context);
};

// The free device memory in bytes, as the driver reports it.
[[nodiscard]] std::uint64_t free_memory(CUcontext context);
// The same for the current context. The caller must be in a relaxed capture mode.
[[nodiscard]] std::uint64_t free_memory();

}  // namespace medusa
