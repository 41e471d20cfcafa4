#include <map>

#include "serialization/graph_columns.hpp"
#include "serialization/graph_store.hpp"
#include "serialization/schema.hpp"
#include "serialization/wire.hpp"

namespace medusa {
namespace {

void add_row(table& columns, const auto& typed, std::size_t expected_rows = 0) {
  body_numbers(typed, [&](const auto&... values) {
    if (columns.empty()) {
      columns.resize(sizeof...(values));
      for (column& each : columns) each.values.reserve(expected_rows);
    }
    auto next = columns.begin();
    (next++->values.push_back(values), ...);
  });
}

struct splitter {
  shape_record shape;
  body_record body;
  std::uint32_t depth = 0;

  // Growing a list would copy it, and take fresh pages each time. Most nodes are kernels.
  void reserve(const graph& saved) {
    for (numbers* list : {&shape.types, &body.argument_sizes, &body.patch_counts})
      list->reserve(saved.nodes.size());
    shape.traits.reserve(2 * saved.nodes.size());
    for (numbers* list : {&shape.edge_steps, &shape.edge_spans, &shape.edge_data})
      list->reserve(saved.edges.size());
    std::size_t bytes = 0;
    for (const node& each : saved.nodes) {
      if (const auto* kernel = std::get_if<kernel_node>(&each)) bytes += kernel->arguments.size();
    }
    body.arguments.reserve(bytes);
  }

  void add(const graph& saved) {
    shape.node_counts.push_back(saved.nodes.size());
    check_graph_size(saved.nodes.size(), saved.edges.size());
    for (const node& each : saved.nodes) {
      shape.types.push_back(each.index());
      std::visit(
          [&](const auto& typed) {
            shape_numbers(typed, [&](const auto&... values) { (shape.traits.push_back(values), ...); });
            add(typed);
          },
          each);
    }
    add(saved.edges);
    check_graph_size(shape.types.size(), shape.edge_steps.size());
  }

  void add(const std::vector<edge>& edges) {
    shape.edge_counts.push_back(edges.size());
    std::uint32_t previous = 0;
    for (const edge& each : edges) {
      if (each.from < previous) fail("a graph's edges are not sorted");
      if ((each.from_port | each.to_port | each.type) > UINT8_MAX)
        fail("an edge's data does not fit its bytes");
      shape.edge_steps.push_back(each.from - previous);
      shape.edge_spans.push_back(each.to - each.from);
      shape.edge_data.push_back(each.from_port | each.to_port << 8 | each.type << 16);
      previous = each.from;
    }
  }

  void add(const empty_node&) {}
  void add(const copy_node& copy) { add_row(body.copies, copy); }
  void add(const fill_node& fill) { add_row(body.fills, fill); }
  void add(const event_node& event) { add_row(body.events, event); }

  void add(const kernel_node& kernel) {
    check_argument_size(kernel.arguments.size());
    shape.traits.push_back(kernel.attributes.size());
    shape.attributes.insert(shape.attributes.end(), kernel.attributes.begin(), kernel.attributes.end());
    add_row(body.kernels, kernel, body.argument_sizes.capacity());
    body.argument_sizes.push_back(kernel.arguments.size());
    body.arguments += kernel.arguments;
    body.patch_counts.push_back(kernel.patches.size());
    body.patches.insert(body.patches.end(), kernel.patches.begin(), kernel.patches.end());
  }

  void add(const collective_node& group) {
    body.call_counts.push_back(group.calls.size());
    body.calls.insert(body.calls.end(), group.calls.begin(), group.calls.end());
  }

  void add(const child_node& parent) {
    if (parent.child.size() != 1) fail("a child node holds {} graphs", parent.child.size());
    check_nesting(++depth);
    add(parent.child.front());
    --depth;
  }
};

struct first_body {
  chunk_id id;
  body_record body;
};

}  // namespace

struct graph_writer::state {
  chunk_sink& sink;
  std::map<chunk_id, first_body> bases;  // by shape
  // The members below are kept between graphs. If freed, their pages would go back to the system, and fault
  // in again.
  std::string arguments;
  std::string encoded;
};

graph_writer::graph_writer(chunk_sink& sink) : state_(new state{sink}) {}
graph_writer::~graph_writer() = default;

graph_entry graph_writer::put(const graph& saved) {
  splitter parts;
  parts.body.arguments = std::move(state_->arguments);
  parts.body.arguments.clear();
  parts.reserve(saved);
  parts.add(saved);
  graph_entry entry{.nodes = parts.shape.types.size(),
                    .has_collectives = !parts.body.call_counts.empty(),
                    .shape = state_->sink.put(wire::encode(parts.shape))};
  const auto base = state_->bases.find(entry.shape);
  const bool is_first = base == state_->bases.end();
  if (!is_first) subtract_base(parts.body, base->second.body);
  state_->encoded = wire::encode(parts.body, std::move(state_->encoded));
  entry.body = state_->sink.put(state_->encoded);
  entry.base = is_first ? entry.body : base->second.id;
  if (is_first) state_->bases.emplace(entry.shape, first_body{entry.body, parts.body});
  state_->arguments = std::move(parts.body.arguments);
  return entry;
}

}  // namespace medusa
