"""A plugin for starts on several emulated GPUs, in which vLLM and FlashInfer use cuda-bindings' runtime.

That package holds a copy of NVIDIA's runtime, which cannot run here. Its two calls go to the emulator's.
"""

import ctypes
import os


def register():
    if os.environ.get("MEDUSA_EMULATOR_NVLINK") != "1":
        return
    from cuda.bindings import runtime

    def through_stand_in(name):
        def call(*arguments):
            function = getattr(ctypes.CDLL("libcudart.so.12"), name)
            return (runtime.cudaError_t(function(*(ctypes.c_void_p(int(one)) for one in arguments))),)

        return call

    for name in ("cudaSetDevice", "cudaMemcpyAsync"):
        setattr(runtime, name, through_stand_in(name))
