// Under `medusa verify`, a recording start reads the conditions of the archive that it will be compared with.
// The program can then size its buffers as a restored start would, and need not measure the same free memory.
#pragma once

#include <optional>

#include "runtime/process.hpp"
#include "serialization/evidence.hpp"

namespace medusa {

// Returns the condition or value `key` of the stage with this number, or of the last stage, if an archive of
// `plan` is for this machine and rank and has it.
[[nodiscard]] std::optional<std::string> verified_condition(const evidence_plan& plan, process_state& process,
                                                            std::uint32_t number, const std::string& key);

// Returns whether the capture of that archive found the host value `name` to be noise.
[[nodiscard]] bool is_verified_noise(const evidence_plan& plan, process_state& process,
                                     const std::string& name);

}  // namespace medusa
