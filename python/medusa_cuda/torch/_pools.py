"""Memory pools that graphs share.

The allocator knows nothing of a restored stage, and would give its memory out again. So a pool has
generations, each a pool of the allocator's, and a stage that runs never captures into one that holds a
restored stage. Capture anticipates that for the stages that will always run, so that both starts agree.
"""

import contextlib
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from medusa_cuda import _driver, api
from medusa_cuda.torch import _layout

_shared: "weakref.WeakValueDictionary[Hashable, Pool]" = weakref.WeakValueDictionary()
_for_good: list["Pool"] = []


def _free(context: int, addresses: list[int]) -> None:
    with contextlib.suppress(api.MedusaError):  # the context has gone, and its memory with it
        for address in addresses:
            _driver.free(context, address)


class Pool:
    """It lives as long as its graphs and their restored outputs."""

    def __init__(self, key: Any = None) -> None:
        self.key = key if key is not None else torch.cuda.graph_pool_handle()
        self.has_skippable = False  # a stage in this generation was saved or restored
        self.advance()
        _shared[self.key] = self

    def advance(self) -> None:
        self.generation = torch.cuda.graph_pool_handle()
        self.has_skippable = False
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # captured into this generation
        _layout.graph_pools.add(tuple(self.generation))

    def adopt(self, segments: list[int], *, is_expandable: bool) -> None:
        """Takes on a restored stage, with the segments that it added."""
        if self.graphs and not self.has_skippable:
            self._hold_generation()
        self.has_skippable = True
        if is_expandable:  # the allocator could not release addresses in which it did not map everything
            _for_good.append(self)
        elif segments:
            weakref.finalize(self, _free, _driver.current_context(), segments).atexit = False

    def _hold_generation(self) -> None:
        """Restored graphs use the memory of those that were captured, and may outlive them."""
        device = torch.cuda.current_device()
        torch._C._cuda_beginAllocateCurrentThreadToPool(device, self.generation)
        torch._C._cuda_endAllocateToPool(device, self.generation)
        weakref.finalize(self, torch._C._cuda_releasePool, device, self.generation).atexit = False


def key_of(pool: Any) -> Any:
    if isinstance(pool, torch.cuda.MemPool):
        pool = pool.id
    if pool is not None and not (isinstance(pool, tuple) and len(pool) == 2):
        raise TypeError(
            f"the pool is {pool!r}; give torch.cuda.graph_pool_handle() or another graph's pool()"
        )
    return pool


def find(key: Any) -> Pool | None:
    return _shared.get(key)
