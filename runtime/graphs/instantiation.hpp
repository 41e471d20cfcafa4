#pragma once

#include <cuda.h>

#include <cstdint>

namespace medusa {

// The arguments that all of the driver's calls for instantiating a graph have in common.
struct instantiation {
  CUgraphExec* exec = nullptr;
  CUgraph graph = nullptr;
  std::uint64_t flags = 0;
  CUstream upload_stream = nullptr;  // null if the call takes no stream
};

}  // namespace medusa
