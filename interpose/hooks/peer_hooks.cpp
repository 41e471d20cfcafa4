#include "interpose/hooks/peer_hooks.hpp"

#include "interpose/hooks/driver_memory_hooks.hpp"
#include "interpose/hooks/hook_state.hpp"

namespace medusa {
namespace {

// cuCtxEnablePeerAccess has no effect on mapped memory, so Medusa sets the access to its own mappings.
CUresult follow_peer_access(const call_site& site, CUresult status, CUcontext peer, bool allowed) {
  if (status != CUDA_SUCCESS) return status;
  the_session().note_side_effect(site, side_effect::unrepeatable);
  const std::optional<std::uint32_t> owner = process().devices.of_context(peer);
  CUdevice reader = 0;
  MEDUSA_CUDA(cuCtxGetDevice, &reader);
  if (owner) process().memory.set_peer_access(reader, *owner, allowed);
  return status;
}

}  // namespace

CUresult on_get_ipc_handle(const original<PFN_cuIpcGetMemHandle_v4010>& real, CUipcMemHandle* handle,
                           CUdeviceptr address) {
  const std::optional<allocation> holder = process().memory.find(address);
  if (!holder || holder->kind() != memory_kind::device || handle == nullptr)
    return real.call(handle, address);
  *handle = process().peers.handle_for(*holder, the_session().rank());
  return CUDA_SUCCESS;
}

CUresult on_open_ipc_handle(const original<PFN_cuIpcOpenMemHandle_v11000>& real, CUdeviceptr* address,
                            CUipcMemHandle handle, unsigned flags) {
  if (!peer_memory::is_medusa_handle(handle))
    return note_imported(real, real.call(address, handle, flags), address);
  if (address == nullptr || (flags & ~CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) != 0)
    return CUDA_ERROR_INVALID_VALUE;
  const std::optional<std::uint32_t> device = process().devices.current();
  if (!device) return CUDA_ERROR_INVALID_CONTEXT;
  session& medusa = the_session();
  if (medusa.is_tracking()) static_cast<void>(medusa.prepare_memory());
  // NCCL chooses when to open a buffer that a peer has registered, so that differs in a restored start.
  const bool repeats = !is_called_by_nccl(real.caller);
  *address = process().peers.open(handle, current_stage_id(), *device, repeats);
  if (repeats) medusa.note_peer_buffer_opened(*address);
  return CUDA_SUCCESS;
}

CUresult on_close_ipc_handle(const original<PFN_cuIpcCloseMemHandle_v4010>& real, CUdeviceptr address) {
  const std::optional<allocation> holder = process().memory.find(address);
  if (!holder) return the_session().give_back(real, {address, 1}, [&] { return real.call(address); });
  if (holder->kind() != memory_kind::imported || holder->record.address != address)
    return CUDA_ERROR_INVALID_VALUE;
  if (!is_called_by_nccl(real.caller)) the_session().note_freeing(*holder, nullptr);
  process().peers.close(*holder);
  return CUDA_SUCCESS;
}

CUresult on_enable_peer(const original<PFN_cuCtxEnablePeerAccess_v4000>& real, CUcontext peer,
                        unsigned flags) {
  return follow_peer_access(real, real.call(peer, flags), peer, true);
}

CUresult on_disable_peer(const original<PFN_cuCtxDisablePeerAccess_v4000>& real, CUcontext peer) {
  return follow_peer_access(real, real.call(peer), peer, false);
}

}  // namespace medusa
