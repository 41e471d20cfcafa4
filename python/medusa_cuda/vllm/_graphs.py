"""Full, piecewise and breakable graphs, of the model and of its draft.

vLLM's own loop runs at every start, and prepares each batch's inputs and attention metadata, which leaves
state that serving needs. Only the forward passes that it then calls are stages: a warm-up and a capture.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper
from vllm.compilation.counter import compilation_counter
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import cudagraph_utils

import medusa_cuda.torch as medusa
from medusa_cuda import api
from medusa_cuda.engines import stores
from medusa_cuda.engines.patching import wrap, wrapped
from medusa_cuda.torch import _paths
from medusa_cuda.torch._lazy_state import side_stream
from medusa_cuda.vllm import _all_reduce, _kernels

Forward = Callable[[Any], None]

# A graph manager's buffers, which every graph fills.
_OUTPUTS = ("hidden_states", "aux_hidden_states", "intermediate_tensors")


def name_of(batch: Any) -> str:
    requests = "" if batch.num_reqs is None else f"x{batch.num_reqs}"
    adapters = f"/lora{batch.num_active_loras}" if batch.num_active_loras else ""
    return f"{batch.cg_mode.name.lower()}/{batch.num_tokens}{requests}{adapters}"


def _entries_of(piece: Any) -> dict[Any, Any]:
    """Returns the table in which a wrapper keeps its graph for each batch."""
    is_breakable = isinstance(piece, BreakableCUDAGraphWrapper)
    return piece.entries if is_breakable else piece.concrete_cudagraph_entries  # type: ignore[no-any-return]


def _on_side_stream(original: Any, device: Any, stream: Any = None) -> Any:
    """vLLM would take a new stream for each capture, whose cuBLAS workspace would outlive a trial one."""
    return original(device, stream or side_stream())


def _was_restored() -> bool:
    return api.get_outcome() == api.Outcome.RESTORED


class Graphs:
    """Make it before the model is compiled. `capturing` is put around vLLM's capture loop."""

    def __init__(self, runner: Any, capturing: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._runner = runner
        self._capturing = capturing
        # The wrappers of a compiled model's pieces and of breakable models, in an order that repeats.
        self._pieces: list[weakref.ref[Any]] = []
        self.managers: dict[str, Any] = {}  # vLLM's graph managers, by the prefix of their stages' names
        self._prefix = ""
        self._full: dict[Any, Any] = {}
        self._until_the_pass = contextlib.ExitStack()
        self._deferred: Callable[[Any], Any] | None = None
        self._last_warm_up: Forward | None = None
        self._was_warm_up_skipped = False
        self._undo = [
            wrap(CUDAGraphWrapper, "__init__", self._note_piece),
            wrap(BreakableCUDAGraphWrapper, "__init__", self._note_piece),
            wrap(cudagraph_utils, "graph_capture", _on_side_stream),
        ]

    def take_all_reduce(self) -> None:
        """Call it before the first stage."""
        self._table = _all_reduce.table()

    def _note_piece(self, original: Any, piece: Any, *arguments: Any, **named: Any) -> None:
        original(piece, *arguments, **named)
        self._pieces.append(weakref.ref(piece))

    @contextlib.contextmanager
    def in_stages(self) -> Iterator[None]:
        """Around the worker's warm-up, once the KV cache is there."""
        runner = self._runner
        medusa.track(block_tables=runner.block_tables, kv_caches=runner.kv_caches)
        medusa.scratch(runner.kv_caches)
        try:
            with wrapped(cudagraph_utils.CudaGraphManager, "capture", self._capture):
                yield
        finally:
            self.withdraw()

    def withdraw(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _prefix_for(self, manager: Any) -> str:
        if manager is self._runner.cudagraph_manager:
            return ""
        held = (name for name, one in _paths.attributes(self._runner.speculator).items() if one is manager)
        name = next(held, None)
        return f"inner{len(self.managers)}/" if name is None else f"draft-{name.partition('_')[0]}/"

    def _capture(self, original: Any, manager: Any, create_forward_fn: Any, *more: Any, **named: Any) -> None:
        medusa.configure(pieces=len(self._live_pieces()))
        self._prefix = self._prefix_for(manager)
        self.managers[self._prefix] = manager

        def prepare(batch: Any) -> Forward:
            self._until_the_pass.close()
            forward = create_forward_fn(batch)
            if batch.cg_mode == CUDAGraphMode.FULL:
                self._until_the_pass.enter_context(wrapped(torch.cuda, "graph", self._defer))
            return functools.partial(self._forward, manager, batch, forward)

        with self._capturing(), self._until_the_pass:
            original(manager, prepare, *more, **named)
        self._table.catch_up()
        manager.graphs.update(self._full)
        self._full.clear()

    def _defer(self, original: Any, _graph: Any, *arguments: Any, **named: Any) -> Any:
        """The loop calls a full graph's forward pass inside `with torch.cuda.graph(...)`. A stage cannot
        begin there, so that block does nothing, and the stage enters it with the same arguments."""
        self._deferred = lambda graph: original(graph, *arguments, **named)
        return contextlib.nullcontext()

    def _forward(self, manager: Any, batch: Any, forward: Forward, mode: Any) -> None:
        self._until_the_pass.close()
        if mode == CUDAGraphMode.NONE:
            self._warm_up(manager, batch, forward)
        elif mode == CUDAGraphMode.PIECEWISE:
            self._capture_pieces(manager, batch, forward)
        elif self._deferred is not None:
            self._capture_whole(manager, batch, forward, self._deferred)
            self._deferred = None
        else:  # another release's loop has begun to capture already
            self._table.catch_up()
            forward(mode)

    def _warm_up(self, manager: Any, batch: Any, forward: Forward) -> None:
        def warm_up() -> None:
            with _kernels.kept():
                forward(CUDAGraphMode.NONE)

        name = f"warm-up/{self._prefix}{name_of(batch)}"
        stores.stage(name, warm_up, {"the forward pass": forward}, is_warm_up=True)
        self._last_warm_up, self._was_warm_up_skipped = forward, _was_restored()
        medusa.scratch([getattr(manager, name, None) for name in _OUTPUTS])

    def _stage(self, manager: Any, batch: Any, forward: Forward, work: Callable[[], Any]) -> tuple[Any, bool]:
        """Returns what `work` does, and whether that was restored."""

        def capture() -> tuple[Any, int]:
            nonlocal forward  # archives of release 502fec1 find their tensors through this variable
            self._table.catch_up()
            if self._last_warm_up is not None and self._was_warm_up_skipped:
                # Libraries cannot set themselves up under capture.
                stores.repeat(functools.partial(self._last_warm_up, CUDAGraphMode.NONE))
            with _kernels.kept():
                result = work()
            return result, self._table.register()

        # A piece cannot run without the attention before it, so only answers check what pieces compute.
        is_whole = batch.cg_mode == CUDAGraphMode.FULL
        _all_reduce.configure_others()
        name, roots = self._prefix + name_of(batch), {"the forward pass": forward}
        result, rows = stores.stage(name, capture, roots, pool=manager.pool, replayable=is_whole)
        self._last_warm_up = None
        is_restored = _was_restored()
        if is_restored:
            self._table.skip(rows)
        return result, is_restored

    def _capture_whole(self, manager: Any, batch: Any, forward: Forward, capturing: Any) -> None:
        def work() -> Any:
            graph = torch.cuda.CUDAGraph()
            with capturing(graph):
                forward(CUDAGraphMode.FULL)
            return graph

        self._full[batch], _ = self._stage(manager, batch, forward, work)

    def _live_pieces(self) -> list[Any]:
        return [piece for reference in self._pieces if (piece := reference()) is not None]

    def _capture_pieces(self, manager: Any, batch: Any, forward: Forward) -> None:
        def work() -> list[Any]:
            tables = list(map(_entries_of, self._live_pieces()))
            earlier = [set(table) for table in tables]
            forward(CUDAGraphMode.PIECEWISE)
            if len(self._live_pieces()) != len(tables):
                api.always_run("it compiles more pieces of the model")
            # The result must be all that keeps them, until the stage has ended.
            return [
                {key: table.pop(key) for key in list(table) if key not in keys}
                for table, keys in zip(tables, earlier, strict=True)
            ]

        entries, is_restored = self._stage(manager, batch, forward, work)
        for piece, added in zip(self._live_pieces(), entries, strict=False):
            # Archives of release 502fec1 have lists of entries.
            table = added if isinstance(added, dict) else {one.batch_descriptor: one for one in added}
            _entries_of(piece).update(table)
            if is_restored and isinstance(piece, CUDAGraphWrapper):
                compilation_counter.num_cudagraph_captured += len(table)
