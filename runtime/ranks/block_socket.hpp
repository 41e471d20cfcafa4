// Passes blocks of device memory between the processes of one user on one host.
//
// The exporter listens on an abstract Unix socket, which leaves no file behind, named by a random
// token. Each connection asks for one allocation, and gets its block as a descriptor.
#pragma once

#include <functional>

#include "runtime/memory/memory.hpp"

namespace medusa {

using block_provider = std::function<shared_block(std::uint64_t address, std::uint64_t serial)>;

// Starts a thread that answers requests until the process ends.
void serve_blocks(std::uint64_t token, block_provider provider);

[[nodiscard]] shared_block fetch_block(std::uint64_t token, std::uint64_t address, std::uint64_t serial);

}  // namespace medusa
