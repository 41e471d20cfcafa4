// The handlers that decoders in other files emit.
#pragma once

#include "emulator/ptx/vector_level.hpp"

namespace medusa::emulator::ptx {

void run_scalar(const instruction& step, warp& w, u32 lanes);

// The vector form of an opcode, if it has one for these operands.
[[nodiscard]] handler find_vector_operation(std::string_view name, const instruction& step,
                                            vector_level level);

// The operands are the elements and then the address.
[[nodiscard]] handler find_load(unsigned element_bytes, unsigned count, vector_level level);
[[nodiscard]] handler find_store(unsigned element_bytes, unsigned count, vector_level level);
// Does an ordinary store for those lanes whose address is a multicast one, and returns them.
[[nodiscard]] u32 store_to_multicast(const instruction& step, warp& w, u32 lanes);

// The operands are a register for each 8 by 8 matrix, the rows' addresses and the member mask.
[[nodiscard]] handler find_matrix_load(vector_level level);
[[nodiscard]] handler find_matrix_store(vector_level level);

// The operands are the old value if it is wanted, the address, and the inputs of `step.scalar`
// after the old value. `mode.variant` elements from the address on are checked as one access.
void run_atomic(const instruction& step, warp& w, u32 lanes);
void run_async_copy(const instruction& step, warp& w, u32 lanes);
void run_fence(const instruction& step, warp& w, u32 lanes);

void run_clock(const instruction& step, warp& w, u32 lanes);
void run_sleep(const instruction& step, warp& w, u32 lanes);
void run_trap(const instruction& step, warp& w, u32 lanes);
void run_printf(const instruction& step, warp& w, u32 lanes);
void run_failed_assertion(const instruction& step, warp& w, u32 lanes);

}  // namespace medusa::emulator::ptx
