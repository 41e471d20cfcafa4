#include "cli/stage_map.hpp"

namespace medusa::cli {

stage_map::stage_map(const checked_rank& rank, const process_story* watched) {
  for (std::uint32_t number = 0; number < rank.results.size(); ++number) {
    if (!rank.restores(number)) continue;
    const stage_record record = get_stage(rank.normal->journal, rank.normal->stages[number].record);
    stage& added = stages_[number];
    for (const graph_entry& graph : record.graphs) {
      added.graphs.push_back(graph.key);
      graph_owners_[digest_of(graph.key)] = number;
    }
    for (const auto* buffers : {&record.dependencies, &record.allocations}) {
      for (const allocation_record& buffer : *buffers) buffer_users_[buffer.address].insert(number);
    }
    for (const kernel_record& kernel : record.kernels)
      kernel_users_[{record.modules[kernel.module].image, kernel.name}].insert(number);
  }
  if (watched == nullptr) return;
  for (const stage_changes& changes : watched->changes) {
    const auto found = stages_.find(changes.stage);
    if (found == stages_.end()) continue;
    stage& changing = found->second;
    changing.saved.insert(changes.saved.begin(), changes.saved.end());
    changing.lost.insert(changes.lost.begin(), changes.lost.end());
    if (watched != rank.normal) changing.lost.insert(changes.repaired.begin(), changes.repaired.end());
  }
}

stage_set stage_map::owners_of(const std::vector<digest>& graphs) const {
  stage_set owners;
  for (const digest& graph : graphs) {
    if (const auto found = graph_owners_.find(graph); found != graph_owners_.end())
      owners.insert(found->second);
  }
  return owners;
}

stage_set stage_map::users_of(std::uint64_t buffer_address) const {
  const auto found = buffer_users_.find(buffer_address);
  return found == buffer_users_.end() ? stage_set() : found->second;
}

stage_set stage_map::users_of(const kernel_seen& kernel) const {
  const auto found = kernel_users_.find({kernel.module.image, kernel.kernel.name});
  return found == kernel_users_.end() ? stage_set() : found->second;
}

stage_set stage_map::with(std::set<memory_span> stage::* list, const memory_span& block) const {
  stage_set found;
  for (const auto& [number, one] : stages_) {
    if (any_overlaps(one.*list, block)) found.insert(number);
  }
  return found;
}

}  // namespace medusa::cli
