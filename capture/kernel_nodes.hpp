// Reads a kernel node of a CUgraph into the archive's model.
#pragma once

#include "capture/pointers.hpp"

namespace medusa {

class kernel_node_reader {
 public:
  kernel_node_reader(const stage_record& record, stage_tables& tables, pointer_finder& pointers)
      : record_(record), tables_(tables), pointers_(pointers) {}

  [[nodiscard]] kernel_node read(CUgraphNode handle, const describer& user);
  // Whether one of the node's parameters is a pointer into memory that has been freed.
  [[nodiscard]] bool uses_freed_memory(const kernel_node& node) const;

 private:
  [[nodiscard]] std::vector<node_attribute> changed_attributes(CUgraphNode handle,
                                                               const CUDA_KERNEL_NODE_PARAMS& launch,
                                                               std::uint32_t kernel, const describer& user);

  const stage_record& record_;
  stage_tables& tables_;
  pointer_finder& pointers_;
  std::vector<std::shared_ptr<const std::vector<node_attribute>>> defaults_;  // by kernel
};

}  // namespace medusa
