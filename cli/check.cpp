#include "cli/check.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace medusa::cli {
namespace {

void check_for_miss(const process_story& recorded, const process_story& checked, starter& warnings) {
  const auto miss = std::ranges::find(checked.checked, "miss", &stage_checked::outcome);
  if (miss == checked.checked.end()) return;
  const std::string where = in_quotes(miss->name) + on_rank(recorded);
  const auto number = static_cast<std::uint32_t>(miss - checked.checked.begin());
  if (number < recorded.stages.size()) {
    throw stage_missed(fmt::format("stage {} did not restore in the checking start ({}): {}", where,
                                   miss->reason, miss->message),
                       number, miss->reason);
  }
  warnings.warn(fmt::format("stage {} is not saved: only the checking start got to it", where));
}

checked_rank match_rank(const process_story& recorded, const stories& restored, starter& warnings) {
  // No replica may miss.
  for (const process_story& story : restored) {
    if (story.began && story.began->rank == recorded.began->rank) check_for_miss(recorded, story, warnings);
  }
  checked_rank rank{&recorded, counterpart_of(recorded, restored)};
  const auto not_reached = [&](std::uint32_t number) {
    return stage_missed(
        fmt::format("the checking start did not get to the end of stage {}{}. The command must "
                    "start the same way each time",
                    in_quotes(recorded.stages[number].name), on_rank(recorded)),
        number);
  };
  if (rank.restored == nullptr) throw not_reached(0);
  for (const stage_entry& stage : recorded.stages) {
    const std::uint32_t number = rank.results.size();
    if (!is_saved(stage)) {
      rank.results.push_back(nullptr);
    } else if (number < rank.restored->checked.size() && rank.restored->checked[number].name == stage.name) {
      rank.results.push_back(&rank.restored->checked[number]);
    } else {
      throw not_reached(number);
    }
  }
  return rank;
}

}  // namespace

checked_start match_stages(const recording& normal, finished_start restored, starter& warnings) {
  checked_start result{std::move(restored)};
  for (const process_story* rank : normal.ranks)
    result.ranks.push_back(match_rank(*rank, result.start.processes, warnings));
  return result;
}

}  // namespace medusa::cli
