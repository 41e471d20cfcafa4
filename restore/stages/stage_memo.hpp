// What earlier stages have checked and set up, for as long as nothing that it rests on has changed. So a
// stage costs the same however many kernels and dependencies it shares with those before it.
#pragma once

#include <map>
#include <set>

#include "restore/archive/prepared_stage.hpp"
#include "runtime/process.hpp"

namespace medusa {

class stage_memo {
 public:
  // Its devices and files match, its modules are kept loaded, and its kernels have their attributes.
  struct code {
    std::vector<module_pointer> modules;
    std::vector<restored_stage::kernel> kernels;
  };

  struct findings {
    const code* known_code = nullptr;  // good until the next `recall`
    bool knows_dependencies = false;   // they are live, and marked as exported and as scratch
  };

  // Call when a stage begins, before any check. It first forgets what is out of date.
  [[nodiscard]] findings recall(process_state& process, const prepared_stage& stage);
  // Call once that stage is restored. Whatever has changed since `recall` shows in the next one.
  void remember(const prepared_stage& stage, const findings& recalled,
                const std::vector<module_pointer>& modules);

 private:
  std::uint64_t code_version_ = 0;
  std::map<digest, code> code_;
  std::shared_ptr<const memory_snapshot> memory_;
  std::set<digest> dependencies_;
};

}  // namespace medusa
