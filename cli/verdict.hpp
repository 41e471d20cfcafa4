// Judges a checking start against a normal one. A difference is harmless, is noise, or remains.
#pragma once

#include "cli/stage_map.hpp"

namespace medusa::cli {

// A difference that is neither harmless nor known to be noise.
struct finding {
  std::uint32_t rank = 0;
  std::string reason;  // completes "it always runs: "
  bool may_be_noise = false;
  // The stages that cause it. With `is_traced` false they are only the likely ones, and none means any.
  stage_set stages;
  bool is_traced = false;
  std::optional<area_seen> block;  // if memory differs
};

struct verdict {
  std::vector<finding> findings;
  // By rank, the blocks that differ and would be harmless if all answers agreed.
  std::map<std::uint32_t, std::vector<area_seen>> excusable;
  evidence_record evidence;
  // For each rank of the checked start, and each of its stages: a graph_reach for each graph.
  std::vector<std::vector<std::vector<std::uint64_t>>> reached;
  // The stages that change memory which a restore leaves alone, on any rank.
  stage_set stages_with_losses;
};

// What a second normal start has shown.
struct explanation {
  noise between_normal_starts;
  const recording* watched = nullptr;  // the latest start that found what each stage changes
};

// `explained` is null until there has been a second normal start.
[[nodiscard]] verdict judge(const recording& normal, const checked_start& checked,
                            const explanation* explained);

}  // namespace medusa::cli
