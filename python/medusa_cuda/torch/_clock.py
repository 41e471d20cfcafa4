"""Tells a stage's own time from that of examining it, so that capture reports a true saving."""

import contextlib
import time
from collections.abc import Iterator

import torch

_examining = 0.0


@contextlib.contextmanager
def examining() -> Iterator[None]:
    """Around what a normal start would not do. One such block may lie inside another."""
    global _examining
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()  # the GPU's share of the work so far is the stage's
    earlier, began = _examining, time.perf_counter()
    try:
        yield
    finally:
        _examining = earlier + time.perf_counter() - began


def now() -> float:
    """In seconds, on a clock that stands still while a stage is examined."""
    return time.perf_counter() - _examining
