// Caches the modules and kernels that earlier stages have set up. Piecewise capture makes thousands of stages
// with the same kernels, and setting those up costs several driver calls for each kernel.
//
// The cache is cleared when a module or a context comes or goes, and when any kernel's attribute is set.
#pragma once

#include <map>

#include "restore/archive/prepared_stage.hpp"
#include "runtime/process.hpp"

namespace medusa {

// The code of a stage that has been restored. The stage's devices and files matched, its modules are kept
// loaded, and its kernels have their attributes.
struct stage_code {
  std::vector<module_pointer> modules;
  std::vector<restored_stage::kernel> kernels;
};

class code_cache {
 public:
  // Call when a stage begins. Returns null unless an earlier stage had the same code. The pointer is valid
  // until the next call.
  [[nodiscard]] const stage_code* find(const module_table& modules, const prepared_stage& stage);
  // Call once that stage is restored. If anything has changed since `find`, the next `find` clears the cache.
  void add(const prepared_stage& stage, const std::vector<module_pointer>& modules);

 private:
  std::uint64_t version_ = 0;
  std::map<digest, stage_code> by_digest_;
};

}  // namespace medusa
