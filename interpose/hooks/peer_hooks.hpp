// Memory that other processes and other GPUs use.
#pragma once

#include <optional>

#include "interpose/session/original.hpp"

namespace medusa {

// A plain copy takes cuMemAlloc's memory from one GPU to another without peer access. For mapped memory
// only a peer copy does, so this makes one. Nothing if the program's own call will do.
[[nodiscard]] std::optional<CUresult> copy_between_gpus(CUdeviceptr to, CUdeviceptr from, std::size_t size,
                                                        CUstream stream);

CUresult on_get_ipc_handle(const original<PFN_cuIpcGetMemHandle_v4010>& real, CUipcMemHandle* handle,
                           CUdeviceptr address);
CUresult on_open_ipc_handle(const original<PFN_cuIpcOpenMemHandle_v11000>& real, CUdeviceptr* address,
                            CUipcMemHandle handle, unsigned flags);
CUresult on_close_ipc_handle(const original<PFN_cuIpcCloseMemHandle_v4010>& real, CUdeviceptr address);
CUresult on_enable_peer(const original<PFN_cuCtxEnablePeerAccess_v4000>& real, CUcontext peer,
                        unsigned flags);
CUresult on_disable_peer(const original<PFN_cuCtxDisablePeerAccess_v4000>& real, CUcontext peer);

}  // namespace medusa
