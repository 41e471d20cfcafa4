// Executable graphs that are made from the archive before the program instantiates its own.
#pragma once

#include <map>
#include <mutex>

#include "restore/graphs/nodes.hpp"
#include "restore/unstaged/graph_description.hpp"
#include "serialization/graph_store.hpp"

namespace medusa {

// The CUgraph that a prepared graph was instantiated from. It is rewritten for each graph of its shape. It
// lives as long as the program may update one of those executable graphs, because the driver identifies their
// nodes by this graph's nodes.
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

  // Both take a record with one graph. This one returns the addresses that its copies and fills use.
  [[nodiscard]] std::vector<std::uint64_t> operands_of(const stage_record& record);
  // Builds or rewrites a source graph, which holds this stage's graph until the next call. The stage must
  // have all its handles except events.
  [[nodiscard]] std::shared_ptr<source_graph> write(restored_stage& stage);

  void drop_sources() { by_shape_.clear(); }
  void forget_context(CUcontext context);

 private:
  void add_events(restored_stage& stage);
  [[nodiscard]] built_graph build(const restored_stage& stage);

  const chunk_source& chunks_;
  graph_reader reader_;
  graph model_;
  chunk_id body_;  // identifies what `model_` holds; zero once that has been patched
  std::map<std::tuple<chunk_id, std::vector<chunk_id>, CUcontext>, std::shared_ptr<source_graph>> by_shape_;
  // Placeholders for the program's events, by context, number and flags. `use_events` replaces them.
  std::map<std::tuple<CUcontext, std::size_t, std::uint32_t>, CUevent> events_;
};

[[nodiscard]] prepared_graph prepare_graph(const std::shared_ptr<source_graph>& source, std::uint64_t flags);
// Gives the prepared graph the events of the program's graph, which must have the same description.
void use_events(const prepared_graph& prepared, const graph_description& live);
void destroy(const prepared_graph& prepared) noexcept;

}  // namespace medusa
