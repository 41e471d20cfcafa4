"""An SGLang plugin that gives emulated GPUs the all-reduces of a B200, if LIKE_BLACKWELL is set.

SGLang looks them up by compute capability, and PyTorch runs on the emulator only as 12.0. FlashInfer's takes
those that it can fuse with a norm. Of the others, SGLang's own takes up to 4 tokens, and PyTorch's symmetric
memory the rest.
"""

import os


def register():
    if not os.environ.get("LIKE_BLACKWELL"):
        return
    import runtime_bindings
    from cuda import cudart
    from cuda.bindings import runtime
    from sglang.srt.distributed.device_communicators import all_reduce_utils, custom_all_reduce_v2
    from sglang.srt.layers import flashinfer_comm_fusion
    from sglang.srt.layers.layer_boundary.residual import add_norm

    runtime_bindings.register()
    cudart.cudaSetDevice = runtime.cudaSetDevice  # FlashInfer prefers the older module
    add_norm._is_sm100_supported = True
    flashinfer_comm_fusion._resolve_backend = lambda *_, **__: "mnnvl"
    all_reduce_utils.TORCH_SYMM_MEM_ALL_REDUCE_MAX_SIZES[12] = {2: 1 << 20}
    own = custom_all_reduce_v2.CustomAllReduceV2
    takes = own.should_custom_ar
    own.should_custom_ar = lambda self, tensor: len(tensor) <= 4 and takes(self, tensor)
