// A saved CUDA graph. Numbers that name a kernel, global, event or communicator index the lists of
// the graph's stage_record. A `device` counts a process's GPUs in the order of their first use.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace medusa {

// A fixed address, or a place in a module's global, which the driver puts somewhere else each time.
struct place {
  std::uint32_t global = 0;   // 0 for a fixed address, or else 1 + the global's index
  std::uint64_t address = 0;  // in a global, the offset
  bool operator==(const place&) const = default;
};

// The 8 bytes at `offset` are saved as zeros, and become the address of `target`.
struct patch {
  std::uint64_t offset = 0;
  place target;
  bool operator==(const patch&) const = default;
};

struct node_attribute {
  std::uint32_t id = 0;  // a CUlaunchAttributeID
  std::string value;     // the first bytes, at most 64, of a CUlaunchAttributeValue
  bool operator==(const node_attribute&) const = default;
};

struct empty_node {
  bool operator==(const empty_node&) const = default;
};

struct kernel_node {
  std::uint32_t kernel = 0;
  std::uint32_t device = 0;
  std::array<std::uint32_t, 3> grid{};
  std::array<std::uint32_t, 3> block{};
  std::uint32_t shared_bytes = 0;
  bool packed = false;    // passed as one `extra` buffer
  std::string arguments;  // as the kernel's parameters are laid out; unless packed, it holds them all
  std::vector<patch> patches;
  std::vector<node_attribute> attributes;  // only the attributes that differ from the default
  bool operator==(const kernel_node&) const = default;
};

struct copy_side {
  place base;
  std::uint32_t memory_type = 0;  // a CUmemorytype
  std::uint64_t x = 0;
  std::uint64_t y = 0;
  std::uint64_t z = 0;
  std::uint64_t pitch = 0;
  std::uint64_t height = 0;
  bool operator==(const copy_side&) const = default;
};

struct copy_node {
  std::uint32_t device = 0;
  copy_side from;
  copy_side to;
  std::uint64_t width = 0;
  std::uint64_t height = 0;
  std::uint64_t depth = 0;
  bool operator==(const copy_node&) const = default;
};

struct fill_node {
  std::uint32_t device = 0;
  place to;
  std::uint64_t pitch = 0;
  std::uint32_t value = 0;
  std::uint32_t element_size = 0;
  std::uint64_t width = 0;
  std::uint64_t height = 0;
  bool operator==(const fill_node&) const = default;
};

struct event_node {
  bool waits = false;  // false if the node records the event
  std::uint32_t event = 0;
  bool operator==(const event_node&) const = default;
};

enum class collective : std::uint32_t {
  all_reduce,
  broadcast,
  reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  gather,
  scatter,
  send,
  receive,
};

struct collective_call {
  collective operation = collective::all_reduce;
  std::uint32_t communicator = 0;
  place send;
  place receive;
  std::uint64_t count = 0;
  std::uint32_t data_type = 0;  // an ncclDataType_t
  std::uint32_t reduction = 0;  // an ncclRedOp_t
  std::uint32_t peer = 0;       // the peer's rank, or the root's
  bool operator==(const collective_call&) const = default;
};

// Stands for the nodes that NCCL added for one call, or one group of calls.
struct collective_node {
  std::uint32_t device = 0;
  std::vector<collective_call> calls;
  bool operator==(const collective_node&) const = default;
};

struct graph;

struct child_node {
  std::vector<graph> child;  // exactly one
  bool operator==(const child_node&) const;
};

using node =
    std::variant<empty_node, kernel_node, copy_node, fill_node, event_node, collective_node, child_node>;

struct edge {
  std::uint32_t from = 0;
  std::uint32_t to = 0;
  std::uint32_t from_port = 0;  // the ports and the type are CUgraphEdgeData's bytes
  std::uint32_t to_port = 0;
  std::uint32_t type = 0;
  auto operator<=>(const edge&) const = default;
};

struct graph {
  std::vector<node> nodes;  // collective nodes stand in the order of their calls
  std::vector<edge> edges;  // sorted
  bool operator==(const graph&) const = default;
};

inline bool child_node::operator==(const child_node& other) const { return child == other.child; }

}  // namespace medusa
