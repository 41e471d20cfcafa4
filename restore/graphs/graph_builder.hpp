// Turns saved graphs into executable ones. For one thread at a time.
//
// Graphs that differ only in their nodes' parameters have the same shape (see serialization/graph_store.hpp).
// Adding nodes costs far more than rewriting their parameters. So the builder keeps one CUgraph for each
// shape, called its builder graph, and rewrites and instantiates that for each graph of the shape.
//
// cuGraphExecUpdate is not used. It is reported to make an executable graph permanently slower, and to ignore
// node attributes.
#pragma once

#include <map>

#include "evidence/graph_witness.hpp"
#include "restore/graphs/partial_graph.hpp"
#include "runtime/driver/devices.hpp"
#include "serialization/graph_store.hpp"

namespace medusa {

class graph_builder {
 public:
  // `witness` is null except in a checking start of `medusa capture`.
  graph_builder(const chunk_source& chunks, device_table& devices, graph_witness* witness = nullptr)
      : chunks_(chunks), reader_(chunks), devices_(devices), witness_(witness) {}

  // `decoded` is the entry's graph if the caller has decoded it already, and otherwise null.
  [[nodiscard]] CUgraphExec build(const restored_stage& stage, const graph_entry& entry,
                                  graph* decoded = nullptr);
  // The same for a graph whose NCCL calls have been issued.
  [[nodiscard]] CUgraphExec finish(const restored_stage& stage, const graph_entry& entry,
                                   partial_graph& partial);
  // Returns a new CUgraph, which the caller owns.
  [[nodiscard]] CUgraph copy(const restored_stage& stage, const graph_entry& entry);
  [[nodiscard]] graph decode(const restored_stage& stage, const graph_entry& entry) {
    return reader_.get(entry, stage.record);
  }

  // Takes over a reader of the same archive, with all that it has cached.
  void use(graph_reader reader) { reader_ = std::move(reader); }

  void drop_builder_graphs() {
    by_shape_.clear();
    model_ = {};
  }
  // Also drops the shapes that the reader has decoded.
  void drop_all_caches() {
    drop_builder_graphs();
    reader_ = graph_reader(chunks_);
  }

 private:
  // Instantiates the graph that `write` returns, with the flags that it was saved with.
  [[nodiscard]] CUgraphExec instantiate(const restored_stage& stage, const graph_entry& entry,
                                        const std::function<CUgraph()>& write);
  // Returns the shape's builder graph with this entry's parameters. It is valid until the next call.
  [[nodiscard]] CUgraph write_builder_graph(const restored_stage& stage, const graph_entry& entry,
                                            graph* decoded);

  const chunk_source& chunks_;
  graph_reader reader_;
  graph model_;  // the graph that was decoded last, whose allocations the next one reuses
  device_table& devices_;
  graph_witness* witness_;
  std::map<std::pair<chunk_id, std::uint32_t>, built_graph> by_shape_;  // by shape and device
};

}  // namespace medusa
