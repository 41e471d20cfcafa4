// What scripts with NCCL share.
#pragma once

#include "tests/starts/ranks.hpp"
#include "tests/support/nccl.hpp"

namespace medusa::testing {

// Makes a communicator of all the ranks.
inline ncclComm_t join(program& engine) {
  ncclUniqueId id{};
  if (engine.rank == 0) MUST(ncclGetUniqueId(&id));
  engine.gather(&id, sizeof id).copy(id.internal, sizeof id);
  ncclComm_t communicator = nullptr;
  MUST(ncclCommInitRank(&communicator, engine.world_size, id, engine.rank));
  return communicator;
}

inline void all_reduce(program& engine, ncclComm_t group, CUdeviceptr from, CUdeviceptr to) {
  MUST(ncclAllReduce(as_pointer(from), as_pointer(to), words, ncclUint32, ncclSum, group, engine.stream));
}

}  // namespace medusa::testing
