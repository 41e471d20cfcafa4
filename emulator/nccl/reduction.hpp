// Arithmetic on NCCL's types. `type` is an ncclDataType_t, and `op` an ncclRedOp_t.
#pragma once

#include <cstddef>

namespace medusa::emulator::nccl {

// Fails for a number that is no type.
[[nodiscard]] std::size_t element_bytes(int type);

// Combines `ranks` consecutive arrays into the first, in order, and rounds to the type at each step.
void reduce(std::byte* arrays, std::size_t count, int ranks, int type, int op);

}  // namespace medusa::emulator::nccl
