// The driver's entry points, found as NVIDIA's libraries find them: dlopen, one dlsym, cuGetProcAddress.
#pragma once

#include <cudaTypedefs.h>

namespace medusa::emulator::nccl {

[[nodiscard]] void* find_entry_point(const char* name, int version);
[[noreturn]] void fail_in_driver(const char* name, CUresult status);

template <class Pointer>
class entry_point;

template <class... Parameters>
class entry_point<CUresult (*)(Parameters...)> {
 public:
  entry_point(const char* name, int version)
      : name_(name),
        function_(reinterpret_cast<CUresult (*)(Parameters...)>(find_entry_point(name, version))) {}

  void operator()(Parameters... arguments) const {
    if (const CUresult status = function_(arguments...); status != CUDA_SUCCESS)
      fail_in_driver(name_, status);
  }

  // For releasing things, which must go on after the context has faulted.
  void unchecked(Parameters... arguments) const noexcept { function_(arguments...); }

 private:
  const char* name_;
  CUresult (*function_)(Parameters...);
};

struct driver_table {
// NOLINTBEGIN(bugprone-macro-parentheses): `member` is a name that is being declared.
#define ENTRY(member, name, version) \
  entry_point<PFN_##name##_v##version> member { #name, version }
  ENTRY(init, cuInit, 2000);
  ENTRY(device_uuid, cuDeviceGetUuid, 11040);
  ENTRY(retain_primary_context, cuDevicePrimaryCtxRetain, 7000);
  ENTRY(current_context, cuCtxGetCurrent, 4000);
  ENTRY(set_context, cuCtxSetCurrent, 4000);
  ENTRY(push_context, cuCtxPushCurrent, 4000);
  ENTRY(pop_context, cuCtxPopCurrent, 4000);
  ENTRY(current_device, cuCtxGetDevice, 2000);
  ENTRY(allocate, cuMemAlloc, 3020);
  ENTRY(free, cuMemFree, 3020);
  ENTRY(device_count, cuDeviceGetCount, 2000);
  ENTRY(can_access_peer, cuDeviceCanAccessPeer, 4000);
  ENTRY(granularity, cuMemGetAllocationGranularity, 10020);
  ENTRY(create_memory, cuMemCreate, 10020);
  ENTRY(retain_memory, cuMemRetainAllocationHandle, 11000);
  ENTRY(release_memory, cuMemRelease, 10020);
  ENTRY(reserve, cuMemAddressReserve, 10020);
  ENTRY(free_reservation, cuMemAddressFree, 10020);
  ENTRY(map, cuMemMap, 10020);
  ENTRY(unmap, cuMemUnmap, 10020);
  ENTRY(set_access, cuMemSetAccess, 10020);
  ENTRY(address_range, cuMemGetAddressRange, 3020);
  ENTRY(allocate_pinned, cuMemHostAlloc, 2020);
  ENTRY(free_pinned, cuMemFreeHost, 2000);
  ENTRY(upload, cuMemcpyHtoDAsync, 3020);
  ENTRY(copy, cuMemcpyAsync, 4000);
  ENTRY(load_library, cuLibraryLoadData, 12000);
  ENTRY(unload_library, cuLibraryUnload, 12000);
  ENTRY(find_kernel, cuLibraryGetKernel, 12000);
  ENTRY(kernel_function, cuKernelGetFunction, 12000);
  ENTRY(launch_kernel, cuLaunchKernel, 4000);
  ENTRY(launch_host_function, cuLaunchHostFunc, 10000);
  ENTRY(create_stream, cuStreamCreate, 2000);
  ENTRY(destroy_stream, cuStreamDestroy, 4000);
  ENTRY(synchronize_stream, cuStreamSynchronize, 2000);
  ENTRY(wait_for_event, cuStreamWaitEvent, 3020);
  ENTRY(create_event, cuEventCreate, 2000);
  ENTRY(destroy_event, cuEventDestroy, 4000);
  ENTRY(record_event, cuEventRecord, 2000);
  ENTRY(synchronize_event, cuEventSynchronize, 2000);
  ENTRY(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010);
  ENTRY(capture_info, cuStreamGetCaptureInfo, 12030);
  ENTRY(update_capture_dependencies, cuStreamUpdateCaptureDependencies, 12030);
  ENTRY(add_wait_node, cuGraphAddEventWaitNode, 11010);
  ENTRY(add_record_node, cuGraphAddEventRecordNode, 11010);
  ENTRY(create_user_object, cuUserObjectCreate, 11030);
  ENTRY(release_user_object, cuUserObjectRelease, 11030);
  ENTRY(graph_retain_user_object, cuGraphRetainUserObject, 11030);
#undef ENTRY
  // NOLINTEND(bugprone-macro-parentheses)
};

[[nodiscard]] const driver_table& driver();

// Makes the context current, and lets this thread allocate while a capture is open.
class driver_scope {
 public:
  explicit driver_scope(CUcontext context);
  ~driver_scope();
  driver_scope(const driver_scope&) = delete;
  driver_scope& operator=(const driver_scope&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  const driver_table& cuda_ = driver();
};

// A handle that a driver call fills in, and another releases.
template <class Handle, auto Release>
class owned {
 public:
  owned() = default;
  ~owned() {
    if (handle != Handle{}) (cuda_.*Release).unchecked(handle);
  }
  owned(const owned&) = delete;
  owned& operator=(const owned&) = delete;

  Handle handle{};

 private:
  const driver_table& cuda_ = driver();
};

using owned_event = owned<CUevent, &driver_table::destroy_event>;

}  // namespace medusa::emulator::nccl
