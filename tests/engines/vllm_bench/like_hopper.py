"""A vLLM plugin that gives emulated GPUs the all-reduces of an H100, if LIKE_HOPPER is set.

vLLM looks them up by compute capability, and PyTorch runs on the emulator only as 12.0. The sizes at which
one takes over from the next are made so small that a model of width 128 uses them all: FlashInfer's up to 2
tokens, vLLM's own up to 4, PyTorch's symmetric memory up to 16, and then NCCL. NCCL's symmetric
memory, if it is turned on, takes all sizes, and does so on two GPUs too.
"""

import os

TOKEN_BYTES = 256


def register():
    if not os.environ.get("LIKE_HOPPER"):
        return
    from vllm.config import compilation
    from vllm.distributed.device_communicators import all_reduce_utils, symm_mem

    def for_all_sizes(value):
        return dict.fromkeys((2, 4, 8), value)

    compilation.FI_ALLREDUCE_FUSION_MAX_SIZE_MB[120] = for_all_sizes(2 * TOKEN_BYTES / 2**20)
    all_reduce_utils.CUSTOM_ALL_REDUCE_MAX_SIZES["12.0"] = for_all_sizes(5 * TOKEN_BYTES)
    all_reduce_utils.SYMM_MEM_ALL_REDUCE_MAX_SIZES["12.0"] = for_all_sizes(16 * TOKEN_BYTES)
    all_reduce_utils.NCCL_SYMM_MEM_ALL_REDUCE_CONFIG.update(min_world_size=2, always_use_above_world_size=1)
    multimem = symm_mem.SymmMemCommunicator._WORLD_SIZES_MULTIMEM
    multimem["12.0"] = multimem["9.0"]
