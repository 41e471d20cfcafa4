// A graph as columns, so that similar numbers stand together and graphs of one shape line up.
//
// Nodes are taken in order, and a child graph's nodes directly after the node that holds it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "serialization/graph.hpp"

namespace medusa {

using numbers = std::vector<std::uint64_t>;

struct shape_record {
  numbers node_counts;  // of each graph, as it begins
  numbers edge_counts;  // of each graph, as it ends: a graph's edges follow those of its children
  numbers types;        // of each node: its index in `node`
  numbers traits;       // of each node: its shape_numbers, and a kernel's count of attributes
  std::vector<node_attribute> attributes;
  numbers edge_steps;  // `from`, less that of the graph's edge before it
  numbers edge_spans;  // `to` less `from`, modulo 2^32
  numbers edge_data;   // from_port + 2^8 to_port + 2^16 type
};

struct column {
  numbers values;
};

// A column for each of a node type's body_numbers, and a row for each node. Without rows it has no columns.
using table = std::vector<column>;

struct body_record {
  bool is_difference = false;
  table kernels;
  table copies;
  table fills;
  table events;
  numbers argument_sizes;  // of each kernel node
  std::string arguments;
  numbers patch_counts;  // of each kernel node
  std::vector<patch> patches;
  numbers call_counts;  // of each collective node
  std::vector<collective_call> calls;
};

// The numbers of a node that belong to the shape. `Node` is const when writing.
template <typename Node, typename Type>
concept node_of = std::is_same_v<std::remove_const_t<Node>, Type>;

void shape_numbers(node_of<empty_node> auto&, auto&&) {}
void shape_numbers(node_of<kernel_node> auto& n, auto&& visit) { visit(n.device); }
void shape_numbers(node_of<copy_node> auto& n, auto&& visit) {
  visit(n.device, n.from.memory_type, n.to.memory_type);
}
void shape_numbers(node_of<fill_node> auto& n, auto&& visit) { visit(n.device); }
void shape_numbers(node_of<event_node> auto& n, auto&& visit) { visit(n.waits); }
void shape_numbers(node_of<collective_node> auto& n, auto&& visit) { visit(n.device); }
void shape_numbers(node_of<child_node> auto&, auto&&) {}

// The numbers of a node that belong to the body.
void body_numbers(node_of<kernel_node> auto& n, auto&& visit) {
  visit(n.kernel, n.grid[0], n.grid[1], n.grid[2], n.block[0], n.block[1], n.block[2], n.shared_bytes,
        n.packed);
}
void body_numbers(node_of<copy_node> auto& n, auto&& visit) {
  visit(n.from.base.global, n.from.base.address, n.from.x, n.from.y, n.from.z, n.from.pitch, n.from.height,
        n.to.base.global, n.to.base.address, n.to.x, n.to.y, n.to.z, n.to.pitch, n.to.height, n.width,
        n.height, n.depth);
}
void body_numbers(node_of<fill_node> auto& n, auto&& visit) {
  visit(n.to.global, n.to.address, n.pitch, n.value, n.element_size, n.width, n.height);
}
void body_numbers(node_of<event_node> auto& n, auto&& visit) { visit(n.event); }

// Each check below throws damaged_archive if its limit is exceeded.
void check_graph_size(std::uint64_t nodes, std::uint64_t edges);
void check_nesting(std::uint32_t depth);
void check_argument_size(std::uint64_t bytes);

// The two functions below are inverses. They XOR the tables and the argument sizes with the base's, and each
// node's arguments with those of the same node in the base, as far as both go.
void subtract_base(body_record& body, const body_record& base);
void add_base(body_record& difference, const body_record& base);

}  // namespace medusa
