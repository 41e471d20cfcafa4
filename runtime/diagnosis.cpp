#include "runtime/diagnosis.hpp"

#include <dlfcn.h>

#include <functional>

#include "runtime/memory/address_plan.hpp"
#include "runtime/memory/backing.hpp"
#include "support/scope_exit.hpp"
#include "support/settings.hpp"
#include "support/text.hpp"

namespace medusa {
namespace {

constexpr int oldest_driver = 12050;  // has cuKernelGetLibrary

std::string try_driver() {
  if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) {
    fail("{}. Install NVIDIA's driver", dlerror());
  }
  std::string description = driver_description();
  int version = 0;
  MEDUSA_CUDA(cuDriverGetVersion, &version);
  if (version < oldest_driver)
    fail("{} is too old. Medusa needs a driver for CUDA 12.5 or later", description);
  const CUresult status = MEDUSA_TRY(cuInit, 0);
  if (status == CUDA_ERROR_NO_DEVICE) fail("{} finds no GPU", description);
  check_status("cuInit", status);
  return description;
}

std::string try_virtual_memory(device_table& devices, range addresses) {
  const gpu& first = devices.at(0);
  block_table blocks(devices);
  blocks.use({addresses.address, first.granule}, 0);
  const scope_exit drop([&] { blocks.drop(addresses.address); });
  const std::string_view written = "medusa";
  devices.write(0, addresses.address, written);
  if (devices.read(0, {addresses.address, written.size()}) != written)
    fail("mapped memory does not keep its contents");
  const bool shares =
      first.allocation.requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE && blocks.share(addresses.address);
  return fmt::format("works in units of {}; processes {} share it", size_text(first.granule),
                     shares ? "can" : "cannot");
}

std::string try_pinned_memory(const gpu& first, range addresses) {
  if (!first.maps_host_pointers)
    return "has no fixed addresses on this GPU, so stages that use it always run";
  const range page{address_plan::host_part(addresses).address, 4096};
  pin_pages(page);
  unpin_pages(page, true);
  return "works at fixed addresses";
}

}  // namespace

void diagnose(const std::function<void(const finding&)>& report) {
  const auto attempt = [&](const std::string& subject, const std::function<std::string()>& test) {
    finding found{subject};
    try {
      found = {subject, true, test()};
    } catch (const error& failure) {
      found.detail = failure.what();
    }
    report(found);
    return found.good;
  };

  if (!attempt("driver", try_driver)) return;
  int count = 0;
  MEDUSA_TRY(cuDeviceGetCount, &count);
  bool all_usable = true;
  for (int ordinal = 0; ordinal < std::max(count, 1); ++ordinal) {
    all_usable &= attempt(fmt::format("GPU {}", ordinal), [&] {
      const gpu found = examine_gpu(ordinal);
      if (!found.has_virtual_memory)
        fail("{} does not support virtual memory management, which Medusa needs", found.model);
      return found.model;
    });
  }
  if (!all_usable) return;

  range addresses;
  CUcontext context = nullptr;
  device_table devices;
  const scope_exit release_context([&] {
    if (context != nullptr) MEDUSA_CLEAN(cuDevicePrimaryCtxRelease, 0);
  });
  const bool reserved = attempt("address range", [&] {
    addresses = settings::address_range();
    MEDUSA_CUDA(cuDevicePrimaryCtxRetain, &context, 0);
    MEDUSA_CUDA(cuCtxSetCurrent, context);
    reserve_range(addresses);
    return fmt::format("{} from {:#x} is free", size_text(addresses.size), addresses.address);
  });
  if (!reserved) return;
  attempt("virtual memory", [&] {
    static_cast<void>(devices.current());
    return try_virtual_memory(devices, addresses);
  });
  attempt("pinned memory", [&] { return try_pinned_memory(devices.at(0), addresses); });
  release_range(addresses);
}

}  // namespace medusa
