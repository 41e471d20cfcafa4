// Legacy IPC, for memory and events. A handle names the exporter's descriptor, and the importer opens that
// through /proc, which the kernel allows only to the same user.

#include <fmt/core.h>
#include <unistd.h>

#include <cstring>

#include "emulator/driver/address_space.hpp"
#include "emulator/driver/capture.hpp"
#include "emulator/driver/device.hpp"
#include "emulator/driver/interprocess_event.hpp"

namespace medusa::emulator {
namespace {

constexpr std::uint64_t memory_magic = 0x316370696173756d;
constexpr std::uint64_t event_magic = 0x317476656173756d;

struct exported_memory {
  std::uint64_t magic = 0;
  physical_memory::locator where;
};

template <class Handle>
Handle handle_of(const physical_memory& memory, std::uint64_t magic) {
  const exported_memory exported{magic, {memory.about().token, getpid(), memory.descriptor()}};
  Handle handle{};
  std::memcpy(handle.reserved, &exported, sizeof exported);
  return handle;
}

template <class Handle>
physical_memory::locator read_handle(const Handle& handle, std::uint64_t magic) {
  exported_memory exported;
  std::memcpy(static_cast<void*>(&exported), handle.reserved, sizeof exported);
  require(exported.magic == magic, "this is not an IPC handle of that kind");
  require(exported.where.process != getpid(), "a process cannot open its own handle",
          CUDA_ERROR_INVALID_CONTEXT);
  return exported.where;
}

}  // namespace

namespace api {

void ipc_get_mem_handle(CUipcMemHandle* handle, CUdeviceptr address) {
  require_context();
  const mapping* found = addresses().containing(address);
  require(found != nullptr && found->kind == memory_kind::device,
          "only cuMemAlloc's memory has an IPC handle");
  given(handle) = handle_of<CUipcMemHandle>(*found->memory, memory_magic);
}

void ipc_open_mem_handle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  const auto current = current_context();
  CUdeviceptr& result = given(address);
  refuse_if_unsafe();
  require(flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "unknown flags");
  const physical_memory::locator exported = read_handle(handle, memory_magic);
  for (auto& [begin, open] : addresses().mappings) {
    if (open.opened == 0 || open.owner != current || open.memory->about().token != exported.token) continue;
    ++open.opened;
    result = begin;
    return;
  }
  const auto memory = physical_memory::located(exported);
  require(memory != nullptr, "the exported memory is gone", CUDA_ERROR_INVALID_HANDLE);
  const CUdevice device = visible_device(memory->about().machine_device);
  require(device == current->device || flags != 0 || !current->peers.empty(),
          "the memory is on another device, and peer access is off", CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
  mapping& added = addresses().add(
      {memory_kind::imported, memory->about().size, memory, current, device < 0 ? current->device : device});
  added.opened = 1;
  result = added.begin;
}

void ipc_close_mem_handle(CUdeviceptr address) {
  const auto current = current_context();
  refuse_if_unsafe();
  mapping* found = addresses().starting_at(address);
  require(found != nullptr && found->opened != 0, "no opened handle starts at the address");
  if (--found->opened != 0) return;
  wait_until_idle(*current);
  if (!current->destroyed) addresses().remove(address);
}

void ipc_get_event_handle(CUipcEventHandle* handle, CUevent exported) {
  require_context();
  CUipcEventHandle& result = given(handle);
  const auto found = find<event>(exported);
  require((found->flags & CU_EVENT_INTERPROCESS) != 0, "the event was not created with CU_EVENT_INTERPROCESS",
          CUDA_ERROR_INVALID_HANDLE);
  result = handle_of<CUipcEventHandle>(found->shared->memory(), event_magic);
}

// The result behaves like an event that was created with CU_EVENT_DISABLE_TIMING alone.
void ipc_open_event_handle(CUevent* opened, CUipcEventHandle handle) {
  const auto current = current_context();
  CUevent& result = given(opened);
  auto memory = physical_memory::located(read_handle(handle, event_magic));
  require(memory != nullptr, "the exported event is gone", CUDA_ERROR_INVALID_HANDLE);
  const auto shared = std::make_shared<interprocess_event>(std::move(memory));
  shared->check();
  const auto created = create<event>(current);
  created->flags = CU_EVENT_DISABLE_TIMING;
  created->shared = shared;
  result = created->handle();
}

}  // namespace api
}  // namespace medusa::emulator
