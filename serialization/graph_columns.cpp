#include "serialization/graph_columns.hpp"

#include <algorithm>
#include <cstring>

#include "serialization/chunks.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

void require_match(bool matches) {
  if (!matches) throw damaged_archive("it does not line up with its base");
}

void flip(numbers& values, const numbers& base) {
  require_match(values.size() == base.size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] ^= base[i];
}

void flip(table& columns, const table& base) {
  require_match(columns.size() == base.size());
  for (std::size_t i = 0; i < columns.size(); ++i) flip(columns[i].values, base[i].values);
}

void flip(char* bytes, const char* base, std::size_t size) {
  using block = std::uint64_t __attribute__((vector_size(16)));
  std::size_t done = 0;
  for (; size - done >= sizeof(block); done += sizeof(block)) {
    block ours;
    block theirs;
    std::memcpy(&ours, bytes + done, sizeof ours);
    std::memcpy(&theirs, base + done, sizeof theirs);
    ours ^= theirs;
    std::memcpy(bytes + done, &ours, sizeof ours);
  }
  for (; done < size; ++done) bytes[done] = static_cast<char>(bytes[done] ^ base[done]);
}

void flip_numbers(body_record& body, const body_record& base) {
  flip(body.kernels, base.kernels);
  flip(body.copies, base.copies);
  flip(body.fills, base.fills);
  flip(body.events, base.events);
  flip(body.argument_sizes, base.argument_sizes);
}

// Both bodies hold their true argument sizes.
void flip_arguments(body_record& body, const body_record& base) {
  require_match(body.argument_sizes.size() == base.argument_sizes.size());
  std::size_t ours = 0;
  std::size_t theirs = 0;
  for (std::size_t i = 0; i < body.argument_sizes.size(); ++i) {
    const std::uint64_t size = body.argument_sizes[i];
    const std::uint64_t base_size = base.argument_sizes[i];
    require_match(size <= body.arguments.size() - ours && base_size <= base.arguments.size() - theirs);
    flip(body.arguments.data() + ours, base.arguments.data() + theirs, std::min(size, base_size));
    ours += size;
    theirs += base_size;
  }
}

}  // namespace

void check_graph_size(std::uint64_t nodes, std::uint64_t edges) {
  if (nodes > limits::graph_nodes)
    fail<damaged_archive>("a graph passes the limit of {} nodes", limits::graph_nodes);
  if (edges > limits::graph_edges)
    fail<damaged_archive>("a graph passes the limit of {} edges", limits::graph_edges);
}

void check_nesting(std::uint32_t depth) {
  if (depth > limits::graph_nesting) {
    fail<damaged_archive>("child graphs pass the limit of {} levels", limits::graph_nesting);
  }
}

void check_argument_size(std::uint64_t bytes) {
  if (bytes > limits::argument_bytes) {
    fail<damaged_archive>("a node's arguments pass the limit of {}", size_text(limits::argument_bytes));
  }
}

void subtract_base(body_record& body, const body_record& base) {
  flip_arguments(body, base);
  flip_numbers(body, base);
  body.is_difference = true;
}

void add_base(body_record& difference, const body_record& base) {
  require_match(difference.is_difference && !base.is_difference);
  flip_numbers(difference, base);
  flip_arguments(difference, base);
  difference.is_difference = false;
}

}  // namespace medusa
