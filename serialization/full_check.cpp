#include "serialization/full_check.hpp"

#include <set>

#include "serialization/graph_store.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

class stage_checker {
 public:
  stage_checker(const chunk_source& source, const std::function<void()>& step)
      : source_(source), step_(step), graphs_(source) {}

  void check(const stage_entry& entry) {
    const stage_record stage = get_stage(source_, entry.record);
    (void)get_config_chain(source_, stage.config,
                           [&](const chunk_id& id) { return !configs_.insert(id).second; });
    (void)get_names_chain(source_, stage.names,
                          [&](const chunk_id& id) { return !names_.insert(id).second; });
    if (entry.inputs != chunk_id{}) (void)get_inputs(source_, entry.inputs);
    for (const contents_record& contents : stage.contents) (void)get_contents(source_, contents);
    for (const value_record& value : stage.values) check(value.bytes);
    for (const module_record& module : stage.modules) {
      for (const blob& part : module.parts) check(part);
    }
    std::uint64_t nodes = 0;
    for (const graph_entry& each : stage.graphs) {
      graphs_.get_into(last_graph_, each, stage);
      nodes += each.nodes;
      step_();
    }
    if (entry.graphs != stage.graphs.size() || entry.nodes != nodes) {
      throw damaged_archive("the index miscounts its graphs or nodes");
    }
  }

 private:
  // Reads a blob piece by piece, and each distinct piece once, so that a blob of repeated pieces costs
  // little.
  void check(const blob& stored) {
    std::uint64_t left = stored.size;
    for (const chunk_id& piece : stored.pieces) {
      const std::uint64_t size = std::min(left, limits::piece_bytes);
      if (pieces_.emplace(piece, size).second) (void)get_blob(source_, {size, {piece}});
      left -= size;
    }
  }

  const chunk_source& source_;
  const std::function<void()>& step_;
  graph_reader graphs_;
  graph last_graph_;  // kept so that the next graph reuses its memory
  std::set<chunk_id> configs_;
  std::set<chunk_id> names_;
  std::set<std::pair<chunk_id, std::uint64_t>> pieces_;
};

}  // namespace

void check_all_records(const chunk_source& source, const index_record& index,
                       const std::function<void()>& step) {
  stage_checker checker(source, step);
  for (const rank_record& rank : index.ranks) {
    (void)get_layout(source, rank.layout);
    for (const stage_entry& entry : rank.stages) {
      try {
        if (is_saved(entry)) checker.check(entry);
      } catch (const damaged_archive& problem) {
        fail<damaged_archive>("rank {}, stage {}: {}", rank.rank, in_quotes(entry.name), problem.what());
      }
      step();
    }
  }
}

}  // namespace medusa
