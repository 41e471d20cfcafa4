// How ranks find each other. A thread of the process that made the id, or of rank 0 under NCCL_COMM_ID,
// takes each rank's address, and sends them all the list.
#pragma once

#include "emulator/nccl/mesh.hpp"

namespace medusa::emulator::nccl {

// The contents of an ncclUniqueId.
struct rendezvous_id {
  std::uint64_t magic = 0;
  std::uint64_t token = 0;
  sockaddr_in address{};
};

[[nodiscard]] rendezvous_id make_rendezvous();
[[nodiscard]] std::shared_ptr<mesh> join(rendezvous_id id, int rank, int size,
                                         const std::array<char, 16>& gpu);

}  // namespace medusa::emulator::nccl
