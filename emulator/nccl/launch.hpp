// Puts a group of calls into their streams, or into the graph that those are capturing.
#pragma once

#include "emulator/nccl/exchange.hpp"

namespace medusa::emulator::nccl {

// Blocks if a call needs a new connection, until the peer makes its matching call.
void launch(std::vector<call> calls);

}  // namespace medusa::emulator::nccl
