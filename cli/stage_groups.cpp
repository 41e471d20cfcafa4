#include "cli/stage_groups.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "support/text.hpp"

namespace medusa::cli {
namespace {

std::string without_numbers(const std::string& text) {
  std::string pattern;
  bool is_in_number = false;
  for (const char letter : text) {
    const bool is_digit = letter >= '0' && letter <= '9';
    if (!is_digit || !is_in_number) pattern += is_digit ? 'N' : letter;
    is_in_number = is_digit;
  }
  return pattern;
}

}  // namespace

std::vector<stage_group> group_stages(const std::vector<stage_brief>& stages, bool folds) {
  constexpr std::size_t most_apart = 3;
  std::map<std::pair<std::string, std::string>, std::vector<std::size_t>> alike;
  for (std::size_t i = 0; i < stages.size(); ++i)
    alike[{without_numbers(stages[i].name), without_numbers(stages[i].always_runs)}].push_back(i);
  std::vector<stage_group> groups;
  for (const auto& [patterns, members] : alike) {
    if (!folds || members.size() <= most_apart) {
      for (const std::size_t i : members) groups.push_back({in_quotes(stages[i].name), stages[i], {i}});
      continue;
    }
    stage_brief total{stages[members.front()].name, stages[members.front()].always_runs};
    for (const std::size_t i : members) {
      total.graphs += stages[i].graphs;
      total.nodes += stages[i].nodes;
    }
    groups.push_back({in_quotes(patterns.first), std::move(total), members});
  }
  std::ranges::sort(groups, {}, [](const stage_group& one) { return one.members.front(); });
  return groups;
}

void gather_stages_without_graphs(std::vector<stage_group>& groups) {
  constexpr std::size_t most_named = 8;
  const auto has_none = [](const stage_group& one) { return one.total.graphs == 0; };
  if (std::ranges::count_if(groups, has_none) < 2) return;
  stage_group all;
  std::size_t count = 0;
  for (const stage_group& group : groups) {
    if (!has_none(group)) continue;
    if (++count <= most_named) all.names += (count == 1 ? "" : ", ") + group.names;
    std::ranges::copy(group.members, std::back_inserter(all.members));
  }
  if (count > most_named) all.names += " and others";
  std::erase_if(groups, has_none);
  groups.push_back(std::move(all));
}

std::string group_text(const stage_group& group) {
  const stage_brief& total = group.total;
  const std::string sizes = count_text(total.graphs, "graph") + ", " + count_text(total.nodes, "node");
  const std::size_t count = group.members.size();
  if (count == 1) {
    return total.always_runs.empty()
               ? fmt::format("stage {} restores: {}", group.names, sizes)
               : fmt::format("stage {} always runs: {}", group.names, total.always_runs);
  }
  if (!total.always_runs.empty()) {
    return fmt::format("{} stages {} always run. The first, {}, always runs: {}", count, group.names,
                       in_quotes(total.name), total.always_runs);
  }
  return total.graphs == 0 ? fmt::format("{} stages with no graphs restore: {}", count, group.names)
                           : fmt::format("{} stages {} restore: {}", count, group.names, sizes);
}

}  // namespace medusa::cli
