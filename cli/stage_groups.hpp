// Folds like stages into one line, since an engine has a stage or two for each of hundreds of batch sizes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace medusa::cli {

struct stage_brief {
  std::string name;
  std::string always_runs;  // why it does; empty if it restores
  std::uint64_t graphs = 0;
  std::uint64_t nodes = 0;
};

struct stage_group {
  std::string names;  // in quotes, with N for each number if there are several stages
  stage_brief total;  // the first stage, with the graphs and nodes of all
  std::vector<std::size_t> members;
};

// Stages are alike if their names, and their reasons to run, differ only in numbers. A few like stages stay
// apart, and all do unless `folds` is set. The groups are in the order of their first stages.
[[nodiscard]] std::vector<stage_group> group_stages(const std::vector<stage_brief>& stages,
                                                    bool folds = true);
// Replaces the groups that have no graphs with one, at the end. All the stages must restore.
void gather_stages_without_graphs(std::vector<stage_group>& groups);

// For example: 51 stages "full/N" restore: 51 graphs, 61302 nodes
[[nodiscard]] std::string group_text(const stage_group& group);

}  // namespace medusa::cli
