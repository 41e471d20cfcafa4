// What the kernels and the host share.
#pragma once

namespace medusa::emulator::nccl {

// In device memory. It describes pinned bytes, whose first word is a staging_state.
struct staging_view {
  const void* owner;  // the communicator
  unsigned char* bytes;
};

enum staging_state : unsigned { results_ready, aborted, failed };

constexpr unsigned long long staging_alignment = 16;

}  // namespace medusa::emulator::nccl
