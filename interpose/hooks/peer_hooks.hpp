// Memory that other processes and other GPUs use.
#pragma once

#include "interpose/session/original.hpp"

namespace medusa {

CUresult on_get_ipc_handle(const original<PFN_cuIpcGetMemHandle_v4010>& real, CUipcMemHandle* handle,
                           CUdeviceptr address);
CUresult on_open_ipc_handle(const original<PFN_cuIpcOpenMemHandle_v11000>& real, CUdeviceptr* address,
                            CUipcMemHandle handle, unsigned flags);
CUresult on_close_ipc_handle(const original<PFN_cuIpcCloseMemHandle_v4010>& real, CUdeviceptr address);
CUresult on_enable_peer(const original<PFN_cuCtxEnablePeerAccess_v4000>& real, CUcontext peer,
                        unsigned flags);
CUresult on_disable_peer(const original<PFN_cuCtxDisablePeerAccess_v4000>& real, CUcontext peer);

}  // namespace medusa
