"""One stage from its beginning to its end, whether it restores or runs."""

import collections
import contextlib
import multiprocessing.util
import threading
from collections.abc import Callable
from typing import Any

import torch

from medusa_cuda import api
from medusa_cuda.api import Mode, Outcome
from medusa_cuda.torch import (
    _conditions,
    _config,
    _graphs,
    _layout,
    _lazy_state,
    _pools,
    _ranks,
    _results,
    _scratch,
    _tracking,
)
from medusa_cuda.torch._layout import Layout
from medusa_cuda.torch._pools import Pool
from medusa_cuda.torch._recording import Recording, generator

_lock = threading.RLock()  # stages on several threads take turns
_times_used: collections.Counter[str] = collections.Counter()
_is_open = False


class StageRun:
    """`work` makes the result, after `warm_up`. `callables` are the program's own, where paths begin."""

    def __init__(
        self,
        name: str,
        work: Callable[[], Any],
        callables: dict[str, Any],
        *,
        warm_up: Callable[[], object] | None = None,
        pool: Any = None,
        stream: torch.cuda.Stream | None = None,
        warm_ups: int | None = None,
        is_value: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name or "\0" in name:
            raise ValueError(f"a stage's name must be text, and not empty or with a zero character: {name!r}")
        for one in callables.values():
            if not callable(one):
                raise TypeError(f"stage {name!r} needs a callable, and was given a {type(one).__name__}")
        self._name, self._work, self._warm_up, self._stream = name, work, warm_up, stream
        self._callables = callables
        self._warm_ups = warm_ups  # how often the warm-up runs what `work` captures, if that is known
        self._is_value = is_value
        self._pool_key = _pools.key_of(pool)
        self._pools: dict[Any, Pool] = {}
        self._will_run = False  # its warm-up has shown that it cannot be saved
        self._is_unforeseen = False  # if it runs after all, it captures elsewhere in a restore
        self._recording: Recording | None = None
        self.restored = False

    def result(self) -> Any:
        global _is_open
        with _lock:
            # Inside another stage, it is part of that one's work.
            if _is_open or not torch.cuda.is_available():
                return self._do_work()
            _is_open = True
            try:
                return self._outermost()
            finally:
                _is_open = False

    def _do_work(self) -> Any:
        if self._warm_up is not None:
            self._warm_up()
        return self._work()

    def _outermost(self) -> Any:
        # These are done without Medusa too, so that a stage which measures memory finds the same.
        _lazy_state.prime(self._stream or torch.cuda.current_stream())
        if not api.is_preloaded():
            _layout.release_cache(collect=False)
            return self._do_work()

        self._mode = api.get_mode()
        # A forked worker ends without the exit handlers that would log the summary and write the report.
        if not _times_used and self._mode == Mode.RESTORE and multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, api.ready, exitpriority=0)
        _times_used[self._name] += 1
        self._key = self._name + (f"#{_times_used[self._name]}" if _times_used[self._name] > 1 else "")
        self._roots = _tracking.roots() | self._callables
        self._is_watched = self._mode != Mode.NORMAL and _layout.can_be_read()
        saved = self._prepare()
        self.restored = api.stage_begin(self._name)
        try:
            result = self._restore(saved) if self.restored and saved else self._run()
            if self._is_watched and self._mode in (Mode.RECORD, Mode.CHECK):
                _scratch.mark(Layout())
        except BaseException:
            api.stage_end(False)
            raise
        api.stage_end(True)
        if not self.restored:
            self._after_running()
        return result

    def _prepare(self) -> _conditions.Record | None:
        """Declares the config, and checks what the library cannot."""
        saved = None
        if self._mode != Mode.NORMAL:
            _config.cover_modules(filter(None, map(_module_of, self._callables.values())))
            _config.declare()
            _tracking.declare()
        if self._mode in (Mode.RESTORE, Mode.CHECK):
            try:
                data = api.get_condition(f"{self._key}#torch")
                saved = _conditions.decode(data) if data is not None else None
                reason = (
                    _conditions.why_not(saved, self._roots)
                    if saved
                    else "PyTorch's tensors were not recorded"
                )
            except Exception as error:
                reason = f"its tensors could not be checked: {error!r}"
            if reason is None:
                return saved
            api.fail_condition(reason)
        _layout.release_cache(collect=self._is_watched and saved is None)
        return None

    def _graph_key(self, number: int) -> str:
        return self._key if number == 0 else f"{self._key}#graph {number}"

    def _restore(self, saved: _conditions.Record) -> Any:
        pool = _pools.find(self._pool_key) or Pool(self._pool_key)
        if saved.result.graphs or saved.segments:
            pool.adopt(saved.segments, is_expandable=saved.is_expandable)
        if saved.random_offset:
            generator().set_offset(generator().get_offset() + saved.random_offset)
        storages = [_results.restored_storage(one, self._roots, pool) for one in saved.result.storages]
        return _results.read(
            saved.result,
            self._roots,
            storages,
            lambda number: _graphs.RestoredGraph(self._graph_key(number), pool),
        )

    def _pool_for(self, key: Any) -> Pool:
        if key in self._pools:
            return self._pools[key]
        # A restore knows only of the pool that was declared, so no other is shared with other stages.
        pool = (_pools.find(key) or Pool(key)) if key == self._pool_key else Pool()
        if pool.has_skippable:
            self._is_unforeseen |= not self._will_run
            if self._will_run or self._mode != Mode.RECORD:
                pool.advance()
        self._pools.update({one: pool for one in (key, pool.key) if one is not None})
        return pool

    def _run(self) -> Any:
        if not self._is_watched:
            api.always_run("PyTorch's allocator is not the native one, so its tensors cannot be checked")
            shares_with_restored = _pools.find(self._pool_key) is not None
            with (
                _graphs.watching(self._pool_for, is_recording=False)
                if shares_with_restored
                else contextlib.nullcontext()
            ):
                return self._put_value(self._do_work())

        before, offset = Layout(), generator().get_offset()
        if self._mode == Mode.RECORD:
            self._recording = Recording(self._roots, before)
        with _graphs.watching(self._pool_for, is_recording=self._recording is not None):
            if self._warm_up is not None:
                self._warm_up()
                if self._recording is not None:
                    self._recording.note_warmed_up()
                shared = _pools.find(self._pool_key)
                if shared is not None and shared.has_skippable:
                    _layout.release_cache(collect=True)
                    self._will_run = generator().get_offset() != offset or Layout().blocks != before.blocks
            holder = [self._put_value(self._work())]
        if self._recording is not None:
            self._save(self._recording, holder)
        _layout.release_cache(collect=self._recording is None)
        return holder[0]

    def _put_value(self, result: Any) -> Any:
        if self._is_value:
            api.put_value(self._key, result.encode())
        return result

    def _save(self, recording: Recording, holder: list[Any]) -> None:
        # Graphs that it has dropped, and their pools, must be free to go.
        pools = [pool for pool in self._pools.values() if pool.graphs]
        try:
            if self._is_value or self._warm_ups is not None:
                recording.check_writes(self._warm_ups)
            recording.save(holder, pools, self._graph_key, f"{self._key}#torch")
        except _results.UnsaveableError as error:
            api.always_run(str(error))
        except Exception as error:
            api.always_run(f"its tensors could not be examined: {error!r}")

    def _after_running(self) -> None:
        outcome = api.get_outcome()
        if self._mode == Mode.RECORD:
            answers = _ranks.allgather(bytes([outcome == Outcome.SAVED]))
            if self._recording and self._recording.condition and all(answer == b"\1" for answer in answers):
                _conditions.note_saved(self._recording.condition)
                for pool in self._pools.values():
                    pool.has_skippable = True
                return
        if self._is_unforeseen and outcome != Outcome.MISS:
            for pool in self._pools.values():
                pool.advance()
            if self._recording is not None:
                self._recording.note_unrepeatable(self._name)


def _module_of(function: Any) -> str | None:
    while hasattr(function, "func"):  # functools.partial
        function = function.func
    name = getattr(function, "__module__", None)
    return name if isinstance(name, str) else None
