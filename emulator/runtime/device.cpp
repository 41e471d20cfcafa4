#include "emulator/runtime/device.hpp"

#include <array>
#include <mutex>

#include "emulator/runtime/driver.hpp"

namespace medusa::emulator::runtime {
namespace {

std::mutex retaining;
std::array<std::atomic<CUcontext>, 64> primaries;

// The device of a thread that has no live context: 0, or the one whose primary context was reset.
int device_without_context() {
  CUcontext current = current_context();
  for (std::size_t device = 0; current != nullptr && device < primaries.size(); ++device) {
    if (primaries[device] == current) return static_cast<int>(device);
  }
  return 0;
}

// Whether the thread has a live context.
bool find_device(int& device) {
  const CUresult status = DRIVER(cuCtxGetDevice, 2000).status_of(&device);
  if (status == CUDA_SUCCESS) return true;
  require(status == CUDA_ERROR_INVALID_CONTEXT || status == CUDA_ERROR_CONTEXT_IS_DESTROYED,
          static_cast<cudaError_t>(status));
  device = device_without_context();
  return false;
}

}  // namespace

CUcontext current_context() {
  CUcontext current = nullptr;
  DRIVER(cuCtxGetCurrent, 4000)(&current);
  return current;
}

int current_device() {
  int device = 0;
  find_device(device);
  return device;
}

CUcontext primary_context(int device) {
  require(device >= 0 && static_cast<std::size_t>(device) < primaries.size(), cudaErrorInvalidDevice);
  const std::lock_guard lock(retaining);
  unsigned flags = 0;
  int active = 0;
  DRIVER(cuDevicePrimaryCtxGetState, 7000)(device, &flags, &active);
  CUcontext primary = primaries[device];
  if (primary != nullptr && active != 0) return primary;
  const bool retained_before = primary != nullptr;
  DRIVER(cuDevicePrimaryCtxRetain, 7000)(&primary, device);
  if (retained_before) DRIVER(cuDevicePrimaryCtxRelease, 11000)(device);
  return primaries[device] = primary;
}

void ensure_context() {
  int device = 0;
  if (!find_device(device)) DRIVER(cuCtxSetCurrent, 4000)(primary_context(device));
}

namespace api {

void get_device_count(int* count) {
  given(count) = 0;
  start_driver();
  DRIVER(cuDeviceGetCount, 2000)(count);
}

void get_device(int* device) { given(device) = current_device(); }
void set_device(int device) { DRIVER(cuCtxSetCurrent, 4000)(primary_context(device)); }
void device_reset() { DRIVER(cuDevicePrimaryCtxReset, 11000)(current_device()); }

void init_device(int device, unsigned device_flags, unsigned flags) {
  require(flags <= cudaInitDeviceFlagsAreValid);
  if (flags != 0) DRIVER(cuDevicePrimaryCtxSetFlags, 11000)(device, device_flags);
  static_cast<void>(primary_context(device));
}

void set_device_flags(unsigned flags) { DRIVER(cuDevicePrimaryCtxSetFlags, 11000)(current_device(), flags); }

void get_device_flags(unsigned* flags) {
  int active = 0;
  DRIVER(cuDevicePrimaryCtxGetState, 7000)(current_device(), flags, &active);
  *flags |= cudaDeviceMapHost;
}

void device_enable_peer_access(int peer, unsigned flags) {
  require(peer != current_device(), cudaErrorInvalidDevice);
  DRIVER(cuCtxEnablePeerAccess, 4000)(primary_context(peer), flags);
}

void device_disable_peer_access(int peer) { DRIVER(cuCtxDisablePeerAccess, 4000)(primary_context(peer)); }
void stream_create(cudaStream_t* stream) { DRIVER(cuStreamCreate, 2000)(stream, CU_STREAM_DEFAULT); }
void event_create(cudaEvent_t* event) { DRIVER(cuEventCreate, 2000)(event, CU_EVENT_DEFAULT); }

}  // namespace api
}  // namespace medusa::emulator::runtime
