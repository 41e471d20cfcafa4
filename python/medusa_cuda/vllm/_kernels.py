"""Triton kernels that a stage is the first to use. A start that skips it would load them while serving."""

import contextlib
from collections.abc import Iterator
from typing import Any

from medusa_cuda import api


@contextlib.contextmanager
def _noted() -> Iterator[list[tuple[Any, Any]]]:
    from triton import knobs

    loaded: list[tuple[Any, Any]] = []
    earlier = knobs.runtime.jit_post_compile_hook

    def note(**details: Any) -> Any:
        loaded.append((details["fn"].jit_function, details["key"]))
        return earlier(**details) if earlier is not None else None

    knobs.runtime.jit_post_compile_hook = note
    try:
        yield loaded
    finally:
        knobs.runtime.jit_post_compile_hook = earlier


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """In a stage, which then always runs if it loads one."""
    with _noted() as loaded:
        yield
    if loaded:
        api.always_run(f"it is the first to use a form of Triton kernel {loaded[0][0].__name__}")


@contextlib.contextmanager
def forgotten() -> Iterator[None]:
    """Later stages load them again, as they do when this one is skipped."""
    with _noted() as loaded:
        yield
    for function, key in loaded:
        for kernels, *_ in function.device_caches.values():
            kernels.pop(key, None)
