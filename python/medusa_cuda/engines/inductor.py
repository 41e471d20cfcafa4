"""Lets Inductor find its tuning in a cache that has moved.

Its compiled artifacts hold the absolute path of each kernel, beside which it looks for the tuner's choice. In
a pod with another HOME it would find none, and would tune again, perhaps to other kernels than the graphs'.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from medusa_cuda.engines import gate, patching

_SEAM = "torch._inductor.runtime.autotune_cache:AutotuneCache._setup_local_cache"


def follow_moves(folders: Mapping[str, str]) -> None:
    """`folders` maps each cache's folder at capture to this start's. An inner folder must come first."""
    moves = {old: new for old, new in folders.items() if old != new}
    if not moves or gate.missing_seam({_SEAM: ("inductor_meta", "dirname")}) is not None:
        return

    def set_up(original: Callable[..., None], cache: Any, meta: Any, dirname: str, *more: Any) -> None:
        folder = Path(dirname)
        if not any(map(folder.is_relative_to, moves.values())):
            moved = (
                Path(new, folder.relative_to(old)) for old, new in moves.items() if folder.is_relative_to(old)
            )
            folder = next(moved, folder)
        original(cache, meta, str(folder), *more)

    patching.wrap_seam(_SEAM, set_up)
