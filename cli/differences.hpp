// Measures how the evidence of two starts differs. verdict.hpp decides what a difference means.
#pragma once

#include <set>

#include "cli/start.hpp"

namespace medusa::cli {

// Numbers in answers may differ by this many times the largest difference between two normal starts, and
// never by more than the cap. Both are fractions of an answer's largest number.
inline constexpr double noise_factor = 4;
inline constexpr double tolerance_cap = 0.02;

// A normal start, with one process chosen for each of this host's ranks.
struct recording {
  // Throws if one archive cannot serve all the processes.
  explicit recording(finished_start finished);

  finished_start start;
  std::vector<const process_story*> ranks;

  [[nodiscard]] const process_story* rank(std::uint32_t number) const;
};

struct memory_comparison {
  std::vector<area_seen> differing;     // each block as an area of its own, without digests
  std::set<memory_span> with_pointers;  // blocks that agree, and hold pointers to memory that has moved
  std::uint64_t agreeing_bytes = 0;
  std::uint64_t buffers = 0;  // of which at least a block agrees
  std::uint64_t globals = 0;
};

[[nodiscard]] memory_comparison compare_memory(const state_seen& normal, const state_seen& other);

// Of the processes with the rank of `normal`, the one that got furthest and then is most like it. May be
// null.
[[nodiscard]] const process_story* counterpart_of(const process_story& normal, const stories& others);

// The largest difference between two answers' numbers, as a fraction of the largest number. It is infinite if
// answers of bytes differ at all, or if the other start lacks the answer.
[[nodiscard]] double deviation(const process_story& normal, const answer_given& answer,
                               const process_story& other);

// Whether some run of the graph in one start wrote what some run in the other did.
[[nodiscard]] bool wrote_the_same(const graph_replayed& first, const graph_replayed& second);
[[nodiscard]] bool read_the_same(const graph_replayed& first, const graph_replayed& second);

// What differs between two normal starts of one rank.
struct rank_noise {
  std::set<memory_span> blocks;
  std::set<std::string> answers;  // of bytes, or given in only one start
  std::set<digest> replay_inputs;
  std::set<digest> replay_outputs;
};

struct noise {
  std::map<std::uint32_t, rank_noise> ranks;
  double tolerance = 0;  // for numbers in answers
};

// Adds what differs between these two normal starts.
void add_noise(noise& found, const recording& first, const recording& second);

}  // namespace medusa::cli
