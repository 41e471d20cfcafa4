// A stage's inputs: the earlier memory from which its saved bytes may have been computed. Capture takes their
// digests, and a later start restores the stage only if its own memory has the same.
#pragma once

#include "runtime/process.hpp"
#include "serialization/evidence.hpp"

namespace medusa {

// Takes the digests of these addresses, which lie in the fixed range. All work on the GPUs must have
// finished.
[[nodiscard]] std::vector<input_seen> inputs_at(process_state& process, const std::vector<range>& addresses,
                                                bool are_required);

// Returns the blocks that differ or are not there, each as input * most_blocks + block. All work on the GPUs
// must have finished.
[[nodiscard]] std::vector<std::uint64_t> changed_inputs(process_state& process, const inputs_record& saved);

// Names an input for messages: `global "table"`, or `the 512 bytes at 0x2f0000000000`.
[[nodiscard]] std::string describe(const input_record& input);

}  // namespace medusa
