"""One stage for each shape that SGLang captures, as a full graph or a breakable one, for any model runner.

SGLang's own loop still prepares the batch and the attention metadata. Only `capture_one` is skipped: two
forward passes to warm up, and one to capture. What that stores, the graph included, is the stage's result.
"""

import collections
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import medusa_cuda.torch as medusa
from medusa_cuda import api
from medusa_cuda.engines import patching, stores
from medusa_cuda.sglang import _features, _memos, _seams

_KV_BUFFERS = ("k_buffer", "v_buffer", "kv_buffer")
_OUTPUT_BUFFERS = ("_output_buffer", "_shared_output_buffer")


class _WarmedUp(BaseException):
    """Ends `capture_one` where it would begin to capture."""


def _stop(scope: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    with scope():  # it also makes some state at its first use
        raise _WarmedUp


def _phase(runner: Any) -> str:
    name = type(runner).__name__.removesuffix("CudaGraphRunner").lower()
    return f"draft-{name}" if runner.model_runner.is_draft_worker and "draft" not in name else name


def _kv_buffers(pool: Any) -> Iterator[object]:
    """A hybrid model's pool holds one for each kind of layer. Recurrent states are not among these."""
    for name, member in getattr(pool, "__dict__", {}).items():
        if name in _KV_BUFFERS:
            yield member
        elif name.endswith("kv_pool") and member is not pool:
            yield from _kv_buffers(member)


def _mark_scratch(backend: Any) -> None:
    """Whatever else warm-ups write, such as an attention backend's workspace, is judged by the answers."""
    model_runner = backend._cuda_graph_runner.model_runner
    # Dummy batches write the cache's padding slot. Outputs and partial results are written before each use.
    medusa.scratch(
        list(_kv_buffers(model_runner.token_to_kv_pool)),
        [one for name, one in vars(model_runner.attn_backend).items() if name.startswith("cuda_graph_attn_")],
        [getattr(backend, name, None) for name in _OUTPUT_BUFFERS],
        backend._outputs,
    )
    # Their counters advance with each call, and a restore skips the same calls on every rank.
    for one in _features.all_reduces():
        workspace = one._lease._workspace
        medusa.scratch(workspace.control.epoch, workspace.control.semaphores[one.rank])


class Stages:
    """`capture_one` takes the place of the backends' method, and is given the original."""

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # of the backends
        self._runners_of_phase: collections.Counter[str] = collections.Counter()
        self._events: dict[str, Any] = {}
        self._memos: list[Any] = []

    @functools.cached_property
    def _tables(self) -> list[Any]:
        return _features.pointer_tables()

    def catch_up(self) -> None:
        """Call it before anything else is captured, and so at the end of each phase."""
        for table in self._tables:
            table.catch_up()

    def _begin(self, backend: Any, capture: Callable[[], object]) -> None:
        """Runs the warm-up of a backend's first shape, which no start skips."""
        runner = backend._cuda_graph_runner
        name = _phase(runner)
        self._runners_of_phase[name] += 1
        if (count := self._runners_of_phase[name]) > 1:
            name += f"-{count}"
        self._names[backend] = name

        def warm_up() -> None:
            api.always_run("the first forward passes load kernels and make what all shapes share")
            module = sys.modules[backend.capture_one.__module__]
            with patching.wrapped(module, _seams.CAPTURE_SCOPE, _stop), contextlib.suppress(_WarmedUp):
                capture()

        medusa.stage(f"warm-up/{name}", warm_up)
        # Unless the user has asked to reserve memory in the pool, this only sets a flag. A stage that is the
        # first to set a flag always runs.
        if getattr(getattr(backend, "_precarve", None), "nbytes", None) == 0:
            backend._precarve.mint()
        # The scheduler waits for this event, which graphs record, before it overwrites their inputs. SGLang
        # makes it under capture. It is made here instead, so that restored graphs can be bound to it.
        if hasattr(runner, _seams.EVENT):
            event = patching.find(_seams.MAKE_EVENT)(runner.device_module)
            if event is not None:
                event.record()  # PyTorch creates an event when it is first recorded
                api.bind_event(f"{name}.{_seams.EVENT}", event.cuda_event)
                medusa.track(**{f"{name}'s event": event})
                self._events[name] = event

    def capture_one(
        self,
        original: Callable[..., None],
        backend: Any,
        shape_key: Any,
        forward_fn: Callable[[], Any],
        *arguments: Any,
        **named: Any,
    ) -> None:
        is_whole = isinstance(backend, patching.find(_seams.FULL_BACKEND))
        memos: list[Any] = []

        def capture() -> list[int] | None:
            """Returns how many rows of each table of pointers it has filled."""
            self.catch_up()
            with _memos.put_back(memos):
                original(backend, shape_key, forward_fn, *arguments, **named)
            return [table.register() for table in self._tables] or None

        # These graphs share executables, which SGLang builds and updates through the driver.
        if getattr(backend, "deduped_cuda_graph", None) is not None:
            capture()
            return
        is_first = backend not in self._names
        if is_first:
            self._begin(backend, capture)
            _mark_scratch(backend)
            self._memos = _memos.find()
        if not is_whole:
            memos += self._memos
        name = self._names[backend]
        rows = [one._num_registered_rows + len(one._pending_graph_inputs) for one in _features.all_reduces()]
        medusa.configure({"next rows of the all-reduce's tables": rows})
        roots = {"backend": backend, "context": patching.find(_seams.CONTEXT)(), "the pass": forward_fn}
        with patching.wrapped_seam(_seams.MAKE_EVENT, lambda *_: self._events.get(name)):
            filled = stores.stage(
                "/".join([name, *(str(part) for part in vars(shape_key).values() if part is not None)]),
                capture,
                roots,
                pool=backend._pool,
                # A segment cannot run without the attention before it, so only answers check it.
                replayable=is_whole,
            )
        if api.get_outcome() == api.Outcome.RESTORED:
            for table, count in zip(self._tables, filled or (), strict=True):
                table.skip(count)
        if is_first:
            medusa.scratch(backend._outputs)
