// Stores a graph as a shape and a body.
//
// The shape is what cannot be rewritten in an existing CUgraph: the edges, and each node's type,
// device, attributes, memory types and direction. Graphs with one `graph_entry::shape` therefore share
// a builder graph. The body is all the rest, stored as its difference from the first body of that shape.
#pragma once

#include <memory>

#include "serialization/chunks.hpp"

namespace medusa {

class graph_writer {
 public:
  explicit graph_writer(chunk_sink& sink);
  ~graph_writer();

  // Stores the graph, and returns its entry without the key and the flags. Throws damaged_archive for a graph
  // past a limit.
  [[nodiscard]] graph_entry put(const graph& saved);

 private:
  struct state;
  std::unique_ptr<state> state_;
};

// Decodes graphs, on one thread at a time. The reader caches the shapes and bases that it used last.
class graph_reader {
 public:
  explicit graph_reader(const chunk_source& source);
  ~graph_reader();
  graph_reader(graph_reader&&) noexcept;
  graph_reader& operator=(graph_reader&&) noexcept;

  // Decodes the entry's shape and base, which other graphs share, so that reading any of them is quicker.
  void keep_shared_parts(const graph_entry& entry);

  // The graph is consistent with the entry and the stage: indices are in range, edges form no cycle,
  // arguments hold their kernel's parameters and their patches, and no child graph has a collective.
  [[nodiscard]] graph get(const graph_entry& entry, const stage_record& stage);
  // Like `get`, but reuses the memory of `result`. After a failure, the contents of `result` are unspecified.
  void get_into(graph& result, const graph_entry& entry, const stage_record& stage);

 private:
  struct state;
  std::unique_ptr<state> state_;
};

}  // namespace medusa
