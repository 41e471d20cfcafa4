// Reads a CUgraph into the archive's model.
#pragma once

#include "capture/collective_log.hpp"
#include "capture/kernel_nodes.hpp"

namespace medusa {

class live_graph_reader {
 public:
  live_graph_reader(const stage_record& record, stage_tables& tables, pointer_finder& pointers,
                    const collective_log& collectives, std::vector<std::string>& warnings)
      : record_(record),
        tables_(tables),
        pointers_(pointers),
        collectives_(collectives),
        warnings_(warnings),
        kernels_(record, tables, pointers) {}

  // Throws `unsaveable`, naming the node and its kernel.
  [[nodiscard]] graph read(CUgraph handle, const std::string& key);

 private:
  [[nodiscard]] graph read_graph(CUgraph handle, const std::string& name, std::uint32_t depth);
  [[nodiscard]] node read_node(CUgraphNode handle, const describer& user, std::uint32_t depth);
  [[nodiscard]] kernel_node read_kernel(CUgraphNode handle, const describer& user);
  [[nodiscard]] copy_node read_copy(CUgraphNode handle, const describer& user);
  [[nodiscard]] fill_node read_fill(CUgraphNode handle, const describer& user);
  [[nodiscard]] collective_node read_collectives(const collective_group& group, const describer& user);

  const stage_record& record_;
  stage_tables& tables_;
  pointer_finder& pointers_;
  const collective_log& collectives_;
  std::vector<std::string>& warnings_;
  kernel_node_reader kernels_;
  bool warned_of_freed_memory_ = false;
};

}  // namespace medusa
