// What tells apart the processes of a command that gives Medusa no ranks, from one start to the next.
#pragma once

#include "runtime/driver/devices.hpp"

namespace medusa {

// The arguments, the first GPU, and the rank that a launcher such as torchrun or mpirun has set.
[[nodiscard]] config_record process_identity(const device_table& devices);

}  // namespace medusa
