#include "restore/stages/stage_memo.hpp"

namespace medusa {

stage_memo::findings stage_memo::recall(process_state& process, const prepared_stage& stage) {
  if (const std::uint64_t version = process.modules.attributes_version(); version != code_version_) {
    code_.clear();
    code_version_ = version;
  }
  if (std::shared_ptr<const memory_snapshot> memory = process.memory.snapshot(); memory != memory_) {
    dependencies_.clear();
    memory_ = std::move(memory);
  }
  const auto found = code_.find(stage.code);
  return {found == code_.end() ? nullptr : &found->second, dependencies_.contains(stage.dependencies)};
}

void stage_memo::remember(const prepared_stage& stage, const findings& recalled,
                          const std::vector<module_pointer>& modules) {
  if (recalled.known_code == nullptr) code_.emplace(stage.code, code{modules, stage.stage->kernels});
  if (!recalled.knows_dependencies) dependencies_.insert(stage.dependencies);
}

}  // namespace medusa
