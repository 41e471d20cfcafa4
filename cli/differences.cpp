#include "cli/differences.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "cli/assembly.hpp"

namespace medusa::cli {
namespace {

constexpr double infinite = std::numeric_limits<double>::infinity();

enum class agreement { unknown, same, different };

agreement compare_block(const area_seen& normal, const area_seen* other, std::size_t block) {
  if (normal.digests[block] == no_digest) return agreement::unknown;
  if (other == nullptr || other->digests.empty())
    return normal.must_exist ? agreement::different : agreement::unknown;
  if (other->digests.at(block) == no_digest) return agreement::unknown;
  const auto portable = [&](const area_seen& area) {
    return (area.portable_digests.empty() ? area.digests : area.portable_digests).at(block);
  };
  const bool is_same = normal.digests[block] == other->digests[block] || portable(normal) == portable(*other);
  return is_same ? agreement::same : agreement::different;
}

template <typename Number>
double deviation_of(std::string_view first, std::string_view second) {
  double largest = 0;
  double difference = 0;
  for (std::size_t offset = 0; offset + sizeof(Number) <= first.size(); offset += sizeof(Number)) {
    Number one = 0;
    Number other = 0;
    std::memcpy(&one, &first[offset], sizeof one);
    std::memcpy(&other, &second[offset], sizeof other);
    if (std::isfinite(one) && std::isfinite(other)) {
      largest = std::max({largest, std::abs(double{one}), std::abs(double{other})});
      difference = std::max(difference, std::abs(double{one} - double{other}));
    } else if (one != other && !(std::isnan(one) && std::isnan(other))) {
      return infinite;
    }
  }
  return difference == 0 ? 0 : difference / largest;
}

// Returns the largest deviation among answers of numbers.
double add_answers(rank_noise& found, const process_story& first, const process_story& second) {
  double largest = 0;
  for (const auto& [key, answer] : first.answers) {
    const double measured = deviation(first, answer, second);
    if (measured != infinite) {
      largest = std::max(largest, measured);
    } else if (answer.type == answer_type::bytes || !second.answers.contains(key)) {
      found.answers.insert(key);
    }
  }
  return largest;
}

void add_replays(rank_noise& found, const process_story& first, const process_story& second) {
  for (const auto& [graph, replay] : first.replays) {
    const auto other = second.replays.find(graph);
    if (other == second.replays.end()) continue;
    if (!read_the_same(other->second, replay)) found.replay_inputs.insert(graph);
    if (other->second.outputs != replay.outputs && other->second.exact_outputs != replay.exact_outputs)
      found.replay_outputs.insert(graph);
  }
}

}  // namespace

recording::recording(finished_start finished)
    : start(std::move(finished)), ranks(choose_ranks(start.processes)) {}

const process_story* recording::rank(std::uint32_t number) const {
  const auto found =
      std::ranges::find(ranks, number, [](const process_story* one) { return one->began->rank; });
  return found == ranks.end() ? nullptr : *found;
}

memory_comparison compare_memory(const state_seen& normal, const state_seen& other) {
  std::map<memory_span, const area_seen*> others;
  std::map<std::vector<std::uint64_t>, const area_seen*> swappable;  // by their digests
  for (const area_seen& area : other.areas) {
    others[area.span] = &area;
    if (area.may_swap) swappable[area.digests] = &area;
  }
  memory_comparison result;
  for (const area_seen& area : normal.areas) {
    const area_seen* theirs = others.contains(area.span) ? others.at(area.span) : nullptr;
    if (area.may_swap && swappable.contains(area.digests)) theirs = swappable.at(area.digests);
    const std::uint64_t agreeing_before = result.agreeing_bytes;
    for (std::size_t number = 0; number < area.digests.size(); ++number) {
      const memory_span block = block_of(area.span, number);
      const agreement outcome = compare_block(area, theirs, number);
      if (outcome == agreement::same && area.digests[number] != theirs->digests[number])
        result.with_pointers.insert(block);
      if (outcome == agreement::same) result.agreeing_bytes += block.size;
      if (outcome == agreement::different)
        result.differing.push_back({block, area.kind, area.description, area.holder_address, area.stage_id});
    }
    if (result.agreeing_bytes != agreeing_before)
      ++(area.kind == area_kind::global ? result.globals : result.buffers);
  }
  return result;
}

const process_story* counterpart_of(const process_story& normal, const stories& others) {
  const process_story* best = nullptr;
  std::pair<std::size_t, std::uint64_t> best_score;
  for (const process_story& other : others) {
    if (!other.began || other.began->rank != normal.began->rank) continue;
    const std::pair score{
        other.checked.size() + other.stages.size(),
        normal.state && other.state ? compare_memory(*normal.state, *other.state).agreeing_bytes : 0};
    if (best != nullptr && score <= best_score) continue;
    best = &other;
    best_score = score;
  }
  return best;
}

double deviation(const process_story& normal, const answer_given& answer, const process_story& other) {
  const auto found = other.answers.find(answer.key);
  if (found == other.answers.end()) return infinite;
  const answer_given& theirs = found->second;
  if (theirs.type != answer.type || theirs.bytes.size != answer.bytes.size) return infinite;
  if (theirs.bytes.pieces == answer.bytes.pieces) return 0;
  if (answer.type == answer_type::bytes) return infinite;
  const auto measure = answer.type == answer_type::float32 ? deviation_of<float> : deviation_of<double>;
  return measure(get_blob(normal.journal, answer.bytes), get_blob(other.journal, theirs.bytes));
}

bool read_the_same(const graph_replayed& first, const graph_replayed& second) {
  return first.inputs == second.inputs || first.exact_inputs == second.exact_inputs;
}

bool wrote_the_same(const graph_replayed& first, const graph_replayed& second) {
  return std::ranges::find_first_of(first.outputs, second.outputs) != first.outputs.end() ||
         std::ranges::find_first_of(first.exact_outputs, second.exact_outputs) != first.exact_outputs.end();
}

void add_noise(noise& found, const recording& first, const recording& second) {
  for (const process_story* one : first.ranks) {
    rank_noise& own = found.ranks[one->began->rank];
    const process_story* other = counterpart_of(*one, second.start.processes);
    if (other == nullptr) continue;
    if (one->state && other->state) {
      for (const area_seen& block : compare_memory(*one->state, *other->state).differing)
        own.blocks.insert(block.span);
    }
    found.tolerance = std::max(found.tolerance, noise_factor * add_answers(own, *one, *other));
    add_replays(own, *one, *other);
  }
  found.tolerance = std::min(found.tolerance, tolerance_cap);
}

}  // namespace medusa::cli
