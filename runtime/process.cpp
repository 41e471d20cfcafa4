#include "runtime/process.hpp"

namespace medusa {

void process_state::settle(std::optional<std::uint32_t> current_device) {
  for (std::uint32_t device = 0, count = devices.count(); device < count; ++device) {
    CUcontext context = devices.context_or_null(device);
    if (context != nullptr &&
        !captures.synchronize(context, std::chrono::seconds(5), device == current_device))
      fail("a stream capture is open, so Medusa cannot wait for the GPU");
  }
  stream_frees.collect();
}

std::uint32_t process_state::device_of(std::uint64_t address) {
  const std::optional<allocation> holder = memory.find(address);
  if (!holder) fail("no buffer is at {:#x}", address);
  if (holder->kind() != memory_kind::reservation) return holder->device;
  if (const std::optional<mapping> mapped = mappings.find(address); mapped && mapped->is_multicast)
    fail("{:#x} is a multicast address, which only a kernel's multimem instructions may use", address);
  for (std::uint32_t device = 0, count = devices.count(); device < count; ++device) {
    const CUmemLocation location{CU_MEM_LOCATION_TYPE_DEVICE, devices.at(device).ordinal};
    unsigned long long access = 0;
    MEDUSA_CUDA(cuMemGetAccess, &access, &location, address);
    if (access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE && devices.has_context(device)) return device;
  }
  fail("no GPU may both read and write the program's mapping at {:#x}", address);
}

void process_state::forget_context(CUcontext context) {
  captures.forget_context(context);
  driver_memory.forget_context(context);
  const std::optional<std::uint32_t> device = devices.known_context(context);
  if (!device) return;
  modules.forget_context(*device);
  memory.forget_context(*device);
  devices.forget_context(*device);
}

std::uint64_t free_memory(CUcontext context) {
  const context_scope scope(context);
  return free_memory();
}

std::uint64_t free_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  MEDUSA_CUDA(cuMemGetInfo, &free, &total);
  return free;
}

}  // namespace medusa
