"""sglang-kernel imports this when it cannot load its compiled library, which needs a newer PyTorch and has no
PTX. Only a few of its operators are defined here, and a call of another is an error."""

import ctypes
import sys
import types

import custom_all_reduce
import torch
from cuda.bindings import runtime
from torch.distributed import _symmetric_memory

# That package next loads a runtime by its path, which SGLang then calls. It must be the stand-in.
sys.modules["sgl_kernel.load_utils"]._find_cuda_home = lambda: sys.prefix
ctypes.CDLL("libcudart.so.13", mode=ctypes.RTLD_GLOBAL)


def weak_ref_tensor(tensor):
    """The same memory, without keeping it alive."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


_library = torch.library.Library("sgl_kernel", "FRAGMENT")
_library.define("weak_ref_tensor(Tensor tensor) -> Tensor")
_library.impl("weak_ref_tensor", weak_ref_tensor, "CUDA")

# SGLang reaches these through `torch.ops`, which takes any attribute.
for name in custom_all_reduce.OPERATORS:
    setattr(torch.ops.sgl_kernel, name, types.SimpleNamespace(default=getattr(custom_all_reduce, name)))


def rendezvous(tensor, group, original=_symmetric_memory.rendezvous):
    """PyTorch takes its tables of peers from the current stream's free blocks, and fills them on the default
    stream. On the emulator, a queued kernel often overwrites them then, or the next one reads too soon."""
    torch.cuda.current_stream().synchronize()
    handle = original(tensor, group)
    torch.cuda.default_stream().synchronize()
    return handle


_symmetric_memory.rendezvous = rendezvous


def capture_info(stream):
    """cuda-bindings holds a copy of NVIDIA's runtime, which cannot run here. SGLang reads only the status."""
    status = ctypes.c_int()
    error = ctypes.CDLL("libcuda.so.1").cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
    return runtime.cudaError_t(error), runtime.cudaStreamCaptureStatus(status.value), None


runtime.cudaStreamGetCaptureInfo = capture_info
