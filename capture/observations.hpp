// Facts about globals and events that the driver has no getter for, and that the hooks note when the program
// obtains them. Safe on several threads.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "runtime/graphs/live_nodes.hpp"
#include "runtime/process.hpp"
#include "support/versioned_cache.hpp"

namespace medusa {

// The stage cannot be saved, so it will run at every start. The message completes "it always runs: ".
class unsaveable : public error {
 public:
  using error::error;
};

struct known_global {
  module_pointer module;
  std::uint32_t device = 0;
  global_variable variable;
};

struct created_event {
  [[nodiscard]] bool is_interprocess() const { return (flags & CU_EVENT_INTERPROCESS) != 0; }

  std::uint32_t stage_id = 0;
  std::uint32_t flags = 0;
  CUcontext context = nullptr;
};

// Caches of what the driver has told about kernels, so that each of a thousand stages need not ask again. The
// version counters of the module table say when they are out of date.
struct kernel_caches {
  // Besides the kernel, the keys hold the shared memory that the stage's nodes need, or the nodes' context.
  using attributes_key = std::tuple<CUfunction, CUkernel, std::uint32_t>;
  using defaults_key = std::tuple<CUfunction, CUkernel, CUcontext>;

  versioned_cache<CUfunction, std::vector<parameter>> parameters;
  versioned_cache<attributes_key, std::vector<function_attribute>> attributes;
  versioned_cache<defaults_key, std::shared_ptr<const std::vector<node_attribute>>> node_defaults;
  versioned_cache<std::pair<CUfunction, CUkernel>, live::cluster_size> required_clusters;
};

class observations {
 public:
  explicit observations(process_state& process) : process_(process) {}

  void note_global(void* module_or_library, const global_variable& variable);
  void note_event(CUevent event, const created_event& created);
  // The module is about to be unloaded, and another module's globals may then get the same addresses.
  void forget_globals(void* module_or_library);
  // Learns all of a module's globals from its image, since a kernel can pass their addresses on.
  void search_for_globals(const module_pointer& module, std::uint32_t device);

  // Returns the global that holds this address, or ends at it.
  [[nodiscard]] std::optional<known_global> global_at(std::uint64_t address) const;
  [[nodiscard]] std::optional<created_event> event(CUevent handle) const;

  kernel_caches kernels;

 private:
  process_state& process_;
  mutable std::mutex mutex_;
  std::map<std::uint64_t, known_global> globals_;
  std::map<CUevent, created_event> events_;
  std::set<std::pair<module_pointer, std::uint32_t>> searched_;
};

}  // namespace medusa
