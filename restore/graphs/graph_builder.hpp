// Turns saved graphs into executable ones. For one thread at a time.
//
// Adding nodes costs far more than rewriting their parameters, so there is one CUgraph for each shape,
// which is rewritten and instantiated for each of its members. cuGraphExecUpdate is no shortcut: it
// leaves an executable graph slower for good, and ignores node attributes.
#pragma once

#include <map>

#include "evidence/graph_witness.hpp"
#include "restore/graphs/nodes.hpp"
#include "runtime/driver/devices.hpp"
#include "serialization/graph_store.hpp"

namespace medusa {

// `witness` is null except in a checking start of `medusa capture`.
[[nodiscard]] CUgraphExec instantiate(CUgraph graph, const graph_entry& entry, const stage_record& stage,
                                      device_table& devices, graph_witness* witness);

class graph_builder {
 public:
  graph_builder(const chunk_source& chunks, device_table& devices, graph_witness* witness = nullptr)
      : reader_(chunks), devices_(devices), witness_(witness) {}

  // `decoded` is the entry's graph, if the caller has it.
  [[nodiscard]] CUgraphExec build(const restored_stage& stage, const graph_entry& entry,
                                  graph* decoded = nullptr);
  [[nodiscard]] CUgraph copy(const restored_stage& stage, const graph_entry& entry);

  // `reader` reads the same chunks.
  void use(graph_reader reader) { reader_ = std::move(reader); }

  [[nodiscard]] bool has_builder_graphs() const { return !by_shape_.empty(); }
  void drop_builder_graphs() {
    by_shape_.clear();
    model_ = {};
  }

 private:
  // Valid until the next call.
  [[nodiscard]] CUgraph prepare(const restored_stage& stage, const graph_entry& entry, graph* decoded);

  graph_reader reader_;
  graph model_;  // kept for its memory
  device_table& devices_;
  graph_witness* witness_;
  std::map<std::pair<chunk_id, std::uint32_t>, built_graph> by_shape_;
};

}  // namespace medusa
