// Takes the state that capture compares: digests of memory and globals, and kernels' attributes.
#pragma once

#include <set>

#include "evidence/survey.hpp"
#include "support/versioned_cache.hpp"

namespace medusa {

// Fills in the digests of each area. An area that is not live gets none, and a block with scratch in it gets
// no_digest. The GPUs must have settled.
void add_digests(process_state& process, const memory_survey& survey, std::vector<area_seen>& areas);

// Sets the digests of the blocks that overlap `ignored` to no_digest.
void ignore_blocks(area_seen& area, const range_set& ignored);

class state_taker {
 public:
  state_taker(process_state& process, global_catalog& globals) : process_(process), globals_(globals) {}

  // The attributes of a saved stage's kernels are compared, as are those that the program has set.
  void note_kernels(const stage_record& stage);

  // For a normal start. Returns nothing if there is more memory than `most_bytes`.
  [[nodiscard]] std::optional<state_seen> take(std::uint64_t most_bytes = UINT64_MAX);
  // For a restored start, which looks at what the normal one saw.
  [[nodiscard]] state_seen take_like(const state_seen& expected);

 private:
  void mark_changed_globals(const memory_survey& survey, std::vector<area_seen>& areas);
  [[nodiscard]] std::vector<function_attribute> attributes_of(const kernel_seen& kernel);
  void add_attributes(std::vector<kernel_seen>& kernels);

  process_state& process_;
  global_catalog& globals_;
  // The module's image, its copy, the kernel's name, its device, and whether it is named by a CUkernel.
  using kernel_key = std::tuple<digest, std::uint32_t, std::string, std::uint32_t, bool>;
  std::map<kernel_key, kernel_seen> kernels_;
  // The state may be taken after each of many stages. These are valid until any kernel's attribute is set.
  versioned_cache<kernel_key, std::vector<function_attribute>> attributes_;
};

}  // namespace medusa
