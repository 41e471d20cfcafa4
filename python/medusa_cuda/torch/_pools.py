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

PoolId = _layout.PoolId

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


def key_of(pool: Any) -> PoolId | None:
    if hasattr(torch.cuda, "MemPool") and isinstance(pool, torch.cuda.MemPool):
        pool = pool.id
    if pool is not None and not (isinstance(pool, tuple) and len(pool) == 2):
        raise TypeError(
            f"the pool is {pool!r}; give torch.cuda.graph_pool_handle() or another graph's pool()"
        )
    return pool


class StagePools:
    """Those that one stage captures into. `key` is that of the one which it has declared."""

    def __init__(self, key: PoolId | None, *, is_recording: bool) -> None:
        self._key = key
        self._is_recording = is_recording
        self._used: dict[PoolId, Pool] = {}
        self._will_run = False
        self._is_unforeseen = False  # if it runs after all, it captures elsewhere in a restore

    def is_shared(self) -> bool:
        return self._key is not None and self._key in _shared

    def declared(self) -> Pool:
        return _shared.get(self._key) or Pool(self._key)

    def shares_with_skippable(self) -> bool:
        return self.is_shared() and self.declared().has_skippable

    def note_will_run(self) -> None:
        """Its warm-up has shown that it cannot be saved."""
        self._will_run = True

    def for_capture(self, given: Any) -> Pool:
        key = key_of(given)
        if key in self._used:
            return self._used[key]
        # A restore knows only of the pool that was declared, so no other is shared with other stages.
        pool = self.declared() if key == self._key else Pool()
        if pool.has_skippable:
            self._is_unforeseen |= not self._will_run
            if self._will_run or not self._is_recording:
                pool.advance()
        self._used.update({one: pool for one in (key, pool.key) if one is not None})
        return pool

    def with_graphs(self) -> list[Pool]:
        """Graphs that the stage has dropped, and their pools, must be free to go."""
        return [pool for pool in self._used.values() if pool.graphs]

    def note_saved(self) -> None:
        for pool in self._used.values():
            pool.has_skippable = True

    def leave_unforeseen(self) -> bool:
        """For a stage that always runs. Returns whether it was captured among stages that will restore."""
        if self._is_unforeseen:
            for pool in self._used.values():
                pool.advance()
        return self._is_unforeseen
