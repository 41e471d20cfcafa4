// Executable graphs that are made from the archive before the program instantiates its own.
#pragma once

#include <map>
#include <mutex>

#include "restore/graphs/nodes.hpp"
#include "restore/unstaged/graph_description.hpp"
#include "serialization/graph_store.hpp"

namespace medusa {

// A CUgraph of Medusa's. It is rewritten for each graph of its shape, and lasts as long as the program may
// update an executable graph that came from it, since the driver knows those by its nodes alone.
struct source_graph {
  std::mutex mutex;  // the driver does not guard a CUgraph
  built_graph built;
};

struct prepared_graph {
  CUgraphExec exec = nullptr;
  CUcontext context = nullptr;
  std::shared_ptr<source_graph> source;
  graph_description description;
};

// For one thread at a time, with the stage's context current.
class source_builder {
 public:
  explicit source_builder(const chunk_source& chunks) : chunks_(chunks), reader_(chunks) {}

  // These take a record with one graph. The first gives the addresses that its copies and fills use.
  [[nodiscard]] std::vector<std::uint64_t> operands_of(const stage_record& record);
  // The stage has all its handles but events. The result holds its graph until the next call.
  [[nodiscard]] std::shared_ptr<source_graph> write(restored_stage& stage);

  void drop_sources() { by_shape_.clear(); }
  void forget_context(CUcontext context);

 private:
  void add_events(restored_stage& stage);
  [[nodiscard]] built_graph build(const restored_stage& stage);

  const chunk_source& chunks_;
  graph_reader reader_;
  graph model_;
  chunk_id body_;  // of the model, while that is as it was read
  std::map<std::tuple<chunk_id, std::vector<chunk_id>, CUcontext>, std::shared_ptr<source_graph>> by_shape_;
  // They stand in for the program's, by number and flags.
  std::map<std::tuple<CUcontext, std::size_t, std::uint32_t>, CUevent> events_;
};

[[nodiscard]] prepared_graph prepare_graph(const std::shared_ptr<source_graph>& source, std::uint64_t flags);
// Gives it the events of the program's graph, which has its description.
void use_events(const prepared_graph& prepared, const graph_description& live);
void destroy(const prepared_graph& prepared) noexcept;

}  // namespace medusa
