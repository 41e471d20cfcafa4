// The environment variables, read at each use. NCCL's own mean what they mean to NVIDIA's library.
#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <optional>

namespace medusa::emulator::nccl {

// NCCL_SOCKET_IFNAME, as that interface's address with no port.
[[nodiscard]] std::optional<sockaddr_in> chosen_interface();

// NCCL_COMM_ID.
[[nodiscard]] std::optional<sockaddr_in> chosen_rendezvous();

// NCCL_HOSTID, or else the host's name, hashed.
[[nodiscard]] std::uint64_t host_identity();

// NCCL_MULTI_RANK_GPU_ENABLE.
[[nodiscard]] bool ranks_may_share_a_gpu();

// MEDUSA_EMULATOR_NCCL_TIMEOUT: how long to wait where NVIDIA's library would wait for ever.
[[nodiscard]] int timeout_seconds();

}  // namespace medusa::emulator::nccl
