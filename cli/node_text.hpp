// Names for the parts of a graph.
#pragma once

#include <array>
#include <string>

#include "serialization/graph.hpp"
#include "support/error.hpp"

namespace medusa::cli {

[[nodiscard]] inline const char* type_name(const node& each) {
  constexpr std::array<const char*, std::variant_size_v<node>> names{
      "empty", "kernel", "copy", "fill", "event", "collective", "child graph"};
  return names.at(each.index());
}

[[nodiscard]] inline const char* operation_name(collective operation) {
  constexpr std::array names{"ncclAllReduce",     "ncclBroadcast", "ncclReduce", "ncclAllGather",
                             "ncclReduceScatter", "ncclAlltoAll",  "ncclGather", "ncclScatter",
                             "ncclSend",          "ncclRecv"};
  return names.at(static_cast<std::size_t>(operation));
}

[[nodiscard]] inline std::string dimensions_text(const std::array<std::uint32_t, 3>& sizes) {
  return fmt::format("{}x{}x{}", sizes[0], sizes[1], sizes[2]);
}

// Empty for an ordinary edge.
[[nodiscard]] inline std::string edge_data_text(const edge& each) {
  if ((each.from_port | each.to_port | each.type) == 0) return "";
  return fmt::format("type {}, port {} to port {}", each.type, each.from_port, each.to_port);
}

}  // namespace medusa::cli
