"""Triton kernels that a stage is the first to use. A start that skips it would load them while serving."""

import contextlib
from collections.abc import Iterator
from typing import Any

from medusa_cuda import api


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """In a stage, which then always runs if it loads one."""
    from triton import knobs

    earlier = knobs.runtime.jit_post_compile_hook
    loaded: list[str] = []

    def note(**details: Any) -> Any:
        loaded.append(details["fn"].name)
        return earlier(**details) if earlier is not None else None

    knobs.runtime.jit_post_compile_hook = note
    try:
        yield
    finally:
        knobs.runtime.jit_post_compile_hook = earlier
    if loaded:
        api.always_run(f"it is the first to use a form of Triton kernel {loaded[0]}")
