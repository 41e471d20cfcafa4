"""The caches that vLLM compiles and tunes into."""

import os
from typing import Any

from medusa_cuda.engines import caches

_TUNING = "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"  # without it, FlashInfer's choices are in vLLM's own cache


def find() -> caches.Caches:
    """Call it once the device is set up. What vLLM reads until then is about the node, so is not carried."""
    from vllm import envs

    folders = {"vllm": envs.VLLM_CACHE_ROOT, **caches.compiler_folders()}
    if tuning := os.environ.get(_TUNING):
        folders["flashinfer-tuning"] = os.path.expanduser(tuning)
    return caches.Caches(folders, {"flashinfer-tuning": _TUNING})


def settle_triton(carried: caches.Caches, model: Any) -> None:
    """vLLM gives Triton's cache one place in every start, except for a model compiled ahead of time."""
    from vllm import envs

    if envs.VLLM_USE_AOT_COMPILE and any(vars(one).get("_allow_aot_compile") for one in model.modules()):
        carried.keep_triton_in_place()
