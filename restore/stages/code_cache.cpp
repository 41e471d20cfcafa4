#include "restore/stages/code_cache.hpp"

#include <utility>

namespace medusa {

const stage_code* code_cache::find(const module_table& modules, const prepared_stage& stage) {
  const std::uint64_t version = modules.attributes_version();
  if (std::exchange(version_, version) != version) by_digest_.clear();
  const auto found = by_digest_.find(stage.code);
  return found == by_digest_.end() ? nullptr : &found->second;
}

void code_cache::add(const prepared_stage& stage, const std::vector<module_pointer>& modules) {
  if (!by_digest_.contains(stage.code))
    by_digest_.emplace(stage.code, stage_code{modules, stage.stage->kernels});
}

}  // namespace medusa
