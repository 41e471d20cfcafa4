"""The caches that vLLM compiles and tunes into."""

import concurrent.futures
import os
from collections.abc import Callable
from typing import Any

from medusa_cuda.engines import caches, patching
from medusa_cuda.vllm import _support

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


def load_artifacts_in_order() -> Callable[[], None]:
    """Has vLLM load a model's compiled pieces on one thread, and returns the function that undoes this.

    On several, timing decides whether a kernel that two pieces share is loaded once or twice.
    """

    def one_thread(executor: Any, *arguments: Any, **named: Any) -> Any:
        return executor(*arguments, **named) if arguments or named else executor(max_workers=1)

    def load_all(original: Any, artifacts: Any) -> None:
        with patching.wrapped(concurrent.futures, "ThreadPoolExecutor", one_thread):
            original(artifacts)

    return patching.wrap_seam(_support.LOAD_ARTIFACTS, load_all)
