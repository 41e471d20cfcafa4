#include "cli/check.hpp"

#include <algorithm>
#include <set>

#include "support/text.hpp"

namespace medusa::cli {
namespace {

std::string rank_text(const process_began& began) {
  return began.world_size == 1 ? "" : fmt::format(" on rank {}", began.rank);
}

void check_for_miss(const process_story& recorded, const process_story& checked, starter& warnings) {
  const auto miss = std::ranges::find(checked.checked, "miss", &stage_checked::outcome);
  if (miss == checked.checked.end()) return;
  const std::string where = in_quotes(miss->name) + rank_text(*recorded.began);
  if (static_cast<std::size_t>(miss - checked.checked.begin()) < recorded.stages.size()) {
    fail("stage {} did not restore in the second start ({}): {}", where, miss->reason, miss->message);
  }
  warnings.warn(fmt::format("stage {} is not saved: only the second start got to it", where));
}

// Of replicas, the one that got furthest. None may miss.
const process_story* find_counterpart(const process_story& recorded, const stories& second,
                                      starter& warnings) {
  const process_story* best = nullptr;
  for (const process_story& story : second) {
    if (!story.began || story.began->rank != recorded.began->rank) continue;
    check_for_miss(recorded, story, warnings);
    if (best == nullptr || story.checked.size() > best->checked.size()) best = &story;
  }
  return best;
}

void compare_contents(const process_story& recorded, const process_story& checked, starter& warnings) {
  constexpr std::size_t most_listed = 10;
  std::set<std::string_view> listed;  // a buffer is compared anew whenever its scratch marks change
  std::size_t differing = 0;
  for (const auto& [subject, first] : recorded.contents) {
    const auto second = checked.contents.find(subject);
    if (second == checked.contents.end() || second->second.moment != first.moment ||
        second->second.contents == first.contents || !listed.insert(first.description).second ||
        ++differing > most_listed) {
      continue;
    }
    warnings.warn(fmt::format(
        "{}{} differs between the two starts {}: a stage's kernels may have left something in it, which a "
        "restored start lacks. {}If nothing reads that, call medusa_mark_scratch on it.",
        first.description, rank_text(*recorded.began), first.moment,
        first.moment == "at ready" ? "" : "If the program resets it later, call medusa_ready after that. "));
  }
  if (differing > most_listed) {
    warnings.warn(
        fmt::format("the same goes for {} more{}", differing - most_listed, rank_text(*recorded.began)));
  }
}

}  // namespace

std::vector<const stage_checked*> check_rank(const process_story& recorded, const stories& second,
                                             starter& warnings) {
  const process_story* checked = find_counterpart(recorded, second, warnings);
  std::vector<const stage_checked*> results;
  for (const stage_entry& stage : recorded.stages) {
    const std::size_t number = results.size();
    if (!is_saved(stage)) {
      results.push_back(nullptr);
    } else if (checked != nullptr && number < checked->checked.size() &&
               checked->checked[number].name == stage.name) {
      results.push_back(&checked->checked[number]);
    } else {
      fail(
          "the second start did not get to the end of stage {}{}. The command must start the same way each "
          "time",
          in_quotes(stage.name), rank_text(*recorded.began));
    }
  }
  if (checked != nullptr) compare_contents(recorded, *checked, warnings);
  return results;
}

}  // namespace medusa::cli
