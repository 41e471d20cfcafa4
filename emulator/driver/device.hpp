// The emulated devices, which are all of one model.
#pragma once

#include <cuda.h>

#include "emulator/driver/settings.hpp"

namespace medusa::emulator {

constexpr int multiprocessors = 4;
constexpr int threads_per_multiprocessor = 2048;
constexpr int blocks_per_multiprocessor = 32;
constexpr int default_shared_bytes = 48 << 10;
constexpr int reserved_shared_bytes = 1 << 10;
constexpr int greatest_stream_priority = -5;

// Applies CUDA_VISIBLE_DEVICES. Fails if that leaves none.
void find_devices();
[[nodiscard]] int device_count();
CUdevice checked_device(CUdevice device);

// A device's number on the machine, which other processes agree on. The reverse is -1 if it is hidden.
[[nodiscard]] int machine_index(CUdevice device);
[[nodiscard]] CUdevice visible_device(int index);

// The most shared memory that a block can opt in to.
[[nodiscard]] int max_shared_bytes();
[[nodiscard]] inline bool has_clusters() { return settings().architecture >= 90; }

}  // namespace medusa::emulator
