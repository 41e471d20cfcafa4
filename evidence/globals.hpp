// The globals of the modules that a process uses. Safe on several threads.
#pragma once

#include <memory>
#include <mutex>

#include "runtime/process.hpp"

namespace medusa {

struct listed_global {
  module_pointer module;
  std::shared_ptr<const module_record> record;  // of the module
  std::uint32_t device = 0;
  global_variable variable;
};

// Sorted by address.
using global_list = std::vector<listed_global>;

// The global that holds this address or ends at it, or null.
[[nodiscard]] const listed_global* global_at(const global_list& globals, std::uint64_t address);

class global_catalog {
 public:
  explicit global_catalog(process_state& process) : process_(process) {}

  // Another start used these modules, so they count even if this one has only loaded them.
  void include(std::vector<module_record> modules);
  [[nodiscard]] std::shared_ptr<const global_list> current();

 private:
  void add_module(global_list& list, const module_pointer& module, const module_record* record);

  process_state& process_;
  std::mutex mutex_;
  std::vector<module_record> included_;
  // Finding a module's globals means decompressing its image, so that is done once for each context.
  std::map<std::pair<module_pointer, CUcontext>, std::vector<global_variable>> variables_;
  std::shared_ptr<const global_list> list_;
  std::tuple<std::uint64_t, std::size_t, std::uint32_t>
      listed_for_;  // the modules' version and count, and GPUs
};

}  // namespace medusa
