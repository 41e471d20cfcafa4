// Takes the state that capture compares: digests of memory and globals, and kernels' attributes.
#pragma once

#include <set>

#include "evidence/survey.hpp"

namespace medusa {

// Fills in the digests of each area. An area that is not live gets none, and a block with scratch in it gets
// no_digest. All work on the GPUs must have finished.
void add_digests(process_state& process, const memory_survey& survey, std::vector<area_seen>& areas);

// Sets the digests of the blocks that overlap `ignored` to no_digest.
void ignore_blocks(area_seen& area, const range_set& ignored);

class state_taker {
 public:
  state_taker(process_state& process, global_catalog& globals) : process_(process), globals_(globals) {}

  // The attributes of a saved stage's kernels are compared, as are those that the program has set.
  void note_kernels(const stage_record& stage);

  // Takes a normal start's state. Returns nothing if there is more memory than `most_bytes`.
  [[nodiscard]] std::optional<state_seen> take(std::uint64_t most_bytes = UINT64_MAX);
  // Takes a restored start's state, for the same areas and kernels as the normal start's.
  [[nodiscard]] state_seen take_like(const state_seen& expected);

 private:
  void mark_changed_globals(const memory_survey& survey, std::vector<area_seen>& areas);
  void add_attributes(std::vector<kernel_seen>& kernels);

  process_state& process_;
  global_catalog& globals_;
  // The module's image, its copy, the kernel's name, its device, and whether it is named by a CUkernel.
  using kernel_key = std::tuple<digest, std::uint32_t, std::string, std::uint32_t, bool>;
  std::map<kernel_key, kernel_seen> kernels_;
};

}  // namespace medusa
