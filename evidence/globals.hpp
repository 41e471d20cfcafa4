// Lists the globals of the modules that a process uses. Safe on several threads.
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

// Returns the global that holds this address or ends at it, or null.
[[nodiscard]] const listed_global* global_at(const global_list& globals, std::uint64_t address);

class global_catalog {
 public:
  explicit global_catalog(process_state& process) : process_(process) {}

  // Lists these modules' globals even if this start has only loaded the modules, because another start used
  // them.
  void include(std::vector<module_record> modules);
  [[nodiscard]] global_list current();

 private:
  void add_module(global_list& list, const module_pointer& module, const module_record* record);

  process_state& process_;
  std::mutex mutex_;
  std::vector<module_record> included_;
  // Finding a module's globals means decompressing its image, so that is done once for each context.
  std::map<std::pair<module_pointer, CUcontext>, std::vector<global_variable>> variables_;
};

}  // namespace medusa
