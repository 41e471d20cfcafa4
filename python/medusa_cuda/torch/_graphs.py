"""The two kinds of graph that a stage can return: one that it captured, and one that was restored."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from medusa_cuda import _driver, api
from medusa_cuda.torch import _random
from medusa_cuda.torch._pools import Pool

_AUTO_FREE_ON_LAUNCH = 1
# With these, engines leave a graph's pool in mid-capture and return to it, to allocate NCCL's memory.
_POOL_SWITCHES = ("_cuda_endAllocateToPool", "_cuda_beginAllocateCurrentThreadToPool")


class _Watch(threading.local):
    """What `watching` has set on this thread."""

    pool_for: Callable[[Any], Pool] | None = None
    is_recording = False
    # The pool that the program gave to the latest capture, and the generation that stands behind it.
    alias: tuple[Any, Any] = None, None


_watch = _Watch()
_unbuilt: "weakref.WeakSet[RestoredGraph]" = weakref.WeakSet()


class CapturedGraph(torch.cuda.CUDAGraph):  # type: ignore[misc]
    """A graph that was made in a stage.

    It allocates from the PyTorch pool that currently stands behind its Medusa pool, which is called that
    pool's generation. While recording, it keeps its `CUgraph` so that Medusa can save the nodes.
    """

    def __new__(cls, keep_graph: bool = False, *more: Any, **named: Any) -> Any:
        return super().__new__(cls, keep_graph or _watch.is_recording, *more, **named)

    def __init__(self, keep_graph: bool = False, *more: Any, **named: Any) -> None:
        super().__init__(keep_graph or _watch.is_recording, *more, **named)
        self.medusa_pool: Pool | None = None
        self.medusa_device: int | None = None
        self.medusa_generators: list[torch.Generator] = []  # the states that the program has registered
        self._medusa_instantiates = _watch.is_recording and not keep_graph

    def register_generator_state(self, generator: torch.Generator) -> None:
        super().register_generator_state(generator)
        self.medusa_generators.append(generator.graphsafe_get_state())

    def capture_begin(self, pool: Any = None, *more: Any, **named: Any) -> None:
        if _watch.pool_for is not None:
            self.medusa_pool = _watch.pool_for(pool)
            self.medusa_pool.graphs.add(self)
            self.medusa_device = torch.cuda.current_device()
            _watch.alias = pool, self.medusa_pool.generation
            pool = self.medusa_pool.generation
        super().capture_begin(pool, *more, **named)

    def capture_end(self) -> None:
        super().capture_end()
        if self._medusa_instantiates:
            self.instantiate()

    def pool(self) -> Any:
        return self.medusa_pool.key if self.medusa_pool is not None else super().pool()

    def reset(self) -> None:
        super().reset()
        if (pool := getattr(self, "medusa_pool", None)) is not None:
            pool.graphs.discard(self)
            self.medusa_pool = None

    def save(self, key: str) -> None:
        flags = _AUTO_FREE_ON_LAUNCH
        if hasattr(self, "raw_cuda_graph_exec"):
            if not self._medusa_instantiates:
                self.instantiate()
            flags = _driver.instantiate_flags(self.raw_cuda_graph_exec())
        api.put_graph(key, self.raw_cuda_graph(), flags)


def _in_generation(original: Callable[[int, Any], None], device: int, pool: Any) -> None:
    given, generation = _watch.alias
    original(device, generation if pool == given else pool)


@contextlib.contextmanager
def watching(pool_for: Callable[[Any], Pool], *, is_recording: bool) -> Iterator[None]:
    """Inside this block `torch.cuda.CUDAGraph()` gives a `CapturedGraph`, so engines need no change."""
    original = torch.cuda.CUDAGraph
    torch.cuda.CUDAGraph = CapturedGraph
    switches = {name: getattr(torch._C, name) for name in _POOL_SWITCHES}
    vars(torch._C).update({name: functools.partial(_in_generation, one) for name, one in switches.items()})
    _watch.pool_for, _watch.is_recording = pool_for, is_recording
    try:
        yield
    finally:
        _watch.pool_for, _watch.is_recording, _watch.alias = None, False, (None, None)
        vars(torch._C).update(switches)
        torch.cuda.CUDAGraph = original


class RestoredGraph:
    """Stands in for a `torch.cuda.CUDAGraph` that a skipped stage would have captured."""

    def __init__(self, key: str, pool: Pool, sources: Sequence[_random.Source] = ()) -> None:
        self._sources = sources  # of its random numbers
        if sources:
            _random.seed_addresses[self] = [address for one in sources for address in one.addresses]
        self._key = key
        self._pool: Pool | None = pool
        self._device = torch.cuda.current_device()
        self._has_been_launched = False
        _unbuilt.add(self)

    def _live_pool(self) -> Pool:
        if self._pool is None:
            raise RuntimeError(f"graph {self._key!r} has been reset")
        return self._pool

    def raw_cuda_graph_exec(self) -> int:
        """Builds the graph if needed, or raises. Medusa owns the result: do not update or destroy it."""
        self._live_pool()
        try:
            executable = api.get_graph(self._key)
        except api.MedusaError:  # PyTorch's cache may have taken the memory that the graph needs
            torch.cuda.empty_cache()
            executable = api.get_graph(self._key)
        if executable is None:
            raise self._gone()
        return executable

    def _gone(self) -> api.MedusaError:
        return api.MedusaError(f"graph {self._key!r} has gone with its context or its NCCL communicator")

    def build(self) -> None:
        """Builds the graph now if the driver allows it. If not, `replay` still works."""
        with contextlib.suppress(api.MedusaError):
            self.raw_cuda_graph_exec()

    def replay(self) -> None:
        """If the driver refuses to build the graph, this launches its nodes one by one."""
        self._live_pool()
        if not self._has_been_launched:  # only the first launch may empty PyTorch's cache, which is slow
            self._has_been_launched = True
            self.build()
        for source in self._sources:
            source.prepare_replay()
        if not api.launch_graph(self._key, torch._C._cuda_getCurrentRawStream(self._device)):
            raise self._gone()

    def pool(self) -> Any:
        return self._live_pool().key

    def reset(self) -> None:
        self._pool = None
        _unbuilt.discard(self)


def build_all() -> None:
    """Builds every restored graph that the program still holds, so that each has taken its memory."""
    while _unbuilt:
        _unbuilt.pop().build()
