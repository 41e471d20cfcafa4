// Which device a thread uses. The driver's current context decides, so both APIs and both versions agree.
#pragma once

#include <cuda.h>

namespace medusa::emulator::runtime {

// Makes a primary context current if the thread has no live context.
void ensure_context();

[[nodiscard]] CUcontext current_context();
[[nodiscard]] int current_device();
[[nodiscard]] CUcontext primary_context(int device);

}  // namespace medusa::emulator::runtime
