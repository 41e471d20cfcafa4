"""One stage from its beginning to its end, whether it restores or runs."""

import collections
import contextlib
import multiprocessing.util
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from medusa_cuda import api
from medusa_cuda.api import Mode, Outcome
from medusa_cuda.torch import (
    _catching_up,
    _clock,
    _conditions,
    _config,
    _fingerprint,
    _graphs,
    _layout,
    _lazy_state,
    _listed,
    _random,
    _ranks,
    _record,
    _results,
    _scratch,
    _series,
    _support,
    _tracking,
)
from medusa_cuda.torch._layout import Layout
from medusa_cuda.torch._pools import PoolId, StagePools
from medusa_cuda.torch._recording import Recording

_MEASURING = ("mem_get_info", "get_memory_info", "memory_stats")

_lock = threading.RLock()  # stages on several threads take turns
_times_used: collections.Counter[str] = collections.Counter()
_is_open = False
_has_skipped_compiling = False  # a restored stage had compiled code at capture
_has_restored = False
_runs_random_graphs = False  # as older archives expect


class Stage(NamedTuple):
    name: str
    work: Callable[[], Any]  # makes the result, after the warm-up
    callables: dict[str, Any]  # the program's own, where paths begin
    warm_up: Callable[[], object] | None = None
    warm_ups: int | None = None  # how often the warm-up runs what `work` captures, if that is known
    pool: PoolId | None = None
    stream: torch.cuda.Stream | None = None  # that it captures on, if that is known
    is_value: bool = False
    is_replayable: bool = True  # each of its graphs can run alone

    def do_work(self) -> Any:
        if self.warm_up is not None:
            self.warm_up()
        return self.work()


def perform(stage: Stage) -> tuple[Any, bool]:
    """Returns its result, and whether that was restored."""
    global _is_open
    with _lock:
        # Inside another stage or a capture, it is part of that one's work.
        if _is_open or not torch.cuda.is_available() or torch.cuda.is_current_stream_capturing():
            if _is_open and not stage.is_replayable:
                api.skip_replays()
            return stage.do_work(), False
        _is_open = True
        try:
            # These are done without Medusa too, so that a stage which measures memory finds the same.
            _prime(stage)
            with _lazy_state.capturing_on_side_stream():
                if api.is_preloaded():
                    with _series.chosen.paused() if _series.chosen else contextlib.nullcontext():
                        return _Run(stage).perform()
                _layout.release_cache(collect=False)
                return stage.do_work(), False
        finally:
            _is_open = False


def _has_own_fingerprint() -> bool:
    return not _listed.is_chosen and _series.chosen is None


def _prime(stage: Stage) -> None:
    if _support.obstacle() is None:
        _lazy_state.prime(stage.stream or torch.cuda.current_stream())


def _prime_streams(streams: list[torch.cuda.Stream]) -> None:
    if streams:
        _lazy_state.prime(*sorted(streams, key=lambda stream: stream.stream_id))


class _Run:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._mode = api.get_mode()
        self._is_watched = self._mode != Mode.NORMAL and _support.obstacle() is None
        self._roots = _tracking.roots() | stage.callables
        self._pools = StagePools(stage.pool, is_recording=self._mode == Mode.RECORD)
        self._recording: Recording | None = None
        self._watch: _fingerprint.Watch | None = None
        self._random: _random.Restoring | None = None
        self._archived_value: bytes | None = None
        # A forked worker ends without the exit handlers that would log the summary and write the report.
        if not _times_used and self._mode == Mode.RESTORE and multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, api.ready, exitpriority=0)
        _times_used[stage.name] += 1
        self._key = stage.name + (f"#{_times_used[stage.name]}" if _times_used[stage.name] > 1 else "")

    def perform(self) -> tuple[Any, bool]:
        began = _clock.now()
        saved = self._load() if self._is_watched else None
        if self._mode != Mode.NORMAL:
            _config.cover(self._stage.callables.values())
            _config.declare(hides_values=not _listed.is_chosen)
            _tracking.declare(saved.unused_names if saved else ())
        if saved is not None:
            saved = self._check(saved)
        elif self._is_watched and _has_own_fingerprint():
            self._look_around()
        if saved is None:
            _layout.release_cache(collect=self._is_watched)
        is_compared = self._is_watched and self._mode in (Mode.RECORD, Mode.CHECK)
        if is_compared:
            # The library may take digests of what the stage can read, which includes the newest tensors.
            with _clock.examining():
                _scratch.mark(Layout())
        is_restored = api.stage_begin(self._stage.name)
        try:
            if not self._stage.is_replayable:
                api.skip_replays()
            if is_restored and saved:
                result = self._restore(saved)
                api.set_stage_time(_clock.now() - began)
            else:
                self._random = None
                if _has_skipped_compiling and self._stage.warm_ups == 0:
                    _catching_up.warm_up(
                        self._stage.callables["the callable"], self._roots, self._stage.stream
                    )
                result = self._run_watched() if self._is_watched else self._run_plainly()
            if is_compared:
                _scratch.mark(Layout())
        except BaseException:
            api.stage_end(False)
            raise
        api.stage_end(True)
        if not is_restored:
            self._after_running()
        if is_compared:
            _scratch.zero_free_blocks()
        if self._archived_value is not None and self._has_measured_memory():
            result = self._archived_value.decode()
        return result, is_restored

    def _has_measured_memory(self) -> bool:
        if self._watch is None:  # as in the plugins, whose only values are such measurements
            return _series.chosen is not None or _listed.is_chosen
        return any(code.co_name in _MEASURING for code in self._watch.trace.codes)

    def _load(self) -> _record.Record | None:
        """Returns what was saved for this stage, if this start may restore it.

        Under `medusa verify` a recording start can read the archive too. It then follows the archive's rules
        and goes on with the archive's measurements of memory, since no two starts measure the same.
        """
        global _runs_random_graphs
        reason = "PyTorch's tensors were not recorded"
        try:
            if (data := api.get_condition(f"{self._key}#torch")) is not None:
                saved = _record.decode(data)
                _runs_random_graphs = not saved.may_have_random_graphs
                if saved.fingerprint is None and _series.chosen is None:
                    _listed.compare_listed_only()
                if self._mode != Mode.RECORD:
                    return saved
                self._archived_value = api.get_condition(self._key) if self._stage.is_value else None
        except Exception as error:
            reason = f"its tensors could not be checked: {error!r}"
        api.fail_condition(reason)
        return None

    def _look_around(self) -> None:
        """For a stage that will run. cuBLAS needs a workspace on each stream that the stage can reach."""
        with _clock.examining():
            try:
                if self._mode == Mode.RECORD:
                    self._watch = _fingerprint.Watch(self._roots)
                    streams = list(self._watch.streams.values())
                else:
                    streams = _fingerprint.streams_in(self._roots)
            except Exception:  # a recording start then makes the stage always run
                return
        _prime_streams(streams)

    def _check(self, saved: _record.Record) -> _record.Record | None:
        """Checks what the library cannot, and returns what was saved if the stage may restore."""
        try:
            if saved.fingerprint is None:
                reason = self._why_not(saved)
            else:
                now = _fingerprint.Comparison(saved.fingerprint, self._roots)
                _prime_streams(now.streams)
                reason = self._why_not(saved) or self._changed_on_host(now)
            if reason is None and saved.random is not None:
                self._random = _random.Restoring(saved.random, self._roots, self._stage.warm_ups)
                reason = self._unless_checking(self._random.changed_start())
        except _random.UnfitError as error:
            reason = str(error)
        except Exception as error:
            reason = f"its tensors could not be checked: {error!r}"
        if reason is None:
            return saved
        api.fail_condition(reason)
        return None

    def _why_not(self, saved: _record.Record) -> str | None:
        return _conditions.why_not(saved.condition, saved.result, self._roots)

    def _changed_on_host(self, now: _fingerprint.Comparison) -> str | None:
        # Once a stage has been skipped, a difference may be that stage's missing effect.
        reason = now.changed_surroundings() or now.changed_value(may_find_noise=not _has_restored)
        return self._unless_checking(reason, ". If no result depends on it, name it in medusa.may_differ")

    def _unless_checking(self, reason: str | None, advice: str = "") -> str | None:
        """A miss in the checking start would fail the capture, which can still compare the two starts."""
        if reason is None or self._mode != Mode.CHECK:
            return reason
        api.log(
            f'warning: stage "{self._stage.name}" will miss in later starts, because the starts of this '
            f"capture differ already: {reason}{advice}."
        )
        return None

    def _graph_key(self, number: int) -> str:
        return self._key if number == 0 else f"{self._key}#graph {number}"

    def _restore(self, saved: _record.Record) -> Any:
        global _has_restored, _has_skipped_compiling
        _has_restored = True
        _has_skipped_compiling |= saved.fingerprint is not None and saved.fingerprint.has_compiled
        pool = self._pools.declared()
        if saved.result.graphs or saved.segments:
            pool.adopt(saved.segments, is_expandable=saved.is_expandable)
        if saved.random_offset:
            _random.default_generator().set_offset(
                _random.default_generator().get_offset() + saved.random_offset
            )
        if (random := self._random) is not None:
            random.skip_draws()
        storages = _results.restored_storages(saved.result, self._roots, pool)
        return _results.read(
            saved.result,
            self._roots,
            storages,
            lambda number: _graphs.RestoredGraph(
                self._graph_key(number), pool, random.sources(number) if random else ()
            ),
        )

    @contextlib.contextmanager
    def _watching_graphs(self) -> Iterator[None]:
        # A value returns no graph. Those that it makes, as torch.compile does, must keep their pools.
        if self._stage.is_value:
            yield
        else:
            with _graphs.watching(self._pools.for_capture, is_recording=self._recording is not None):
                yield

    def _put_value(self, result: Any) -> Any:
        if self._stage.is_value:
            api.put_value(self._key, result.encode())
        return result

    def _run_plainly(self) -> Any:
        if (reason := _support.obstacle()) is not None:
            api.always_run(reason)
        # After a miss, its pool may still be that of restored stages.
        with self._watching_graphs() if self._pools.is_shared() else contextlib.nullcontext():
            return self._put_value(self._stage.do_work())

    def _run_watched(self) -> Any:
        before, offset = Layout(), _random.default_generator().get_offset()
        if self._mode == Mode.RECORD:
            self._recording = Recording(self._roots, before, self._watch, self._stage.warm_ups)
        began = _clock.now()
        with self._watching_graphs():
            if self._stage.warm_up is not None:
                with self._following():
                    self._stage.warm_up()
                with _clock.examining():
                    self._after_warm_up(before, offset)
            with self._following():
                holder = [self._put_value(self._stage.work())]
        if self._recording is not None:
            torch.cuda.synchronize()
            api.set_stage_time(_clock.now() - began)
            self._save(self._recording, holder)
        _layout.release_cache(collect=self._recording is None)
        return holder[0]

    @contextlib.contextmanager
    def _following(self) -> Iterator[None]:
        """Around the warm-up and around the work, to see what they read and change on the host."""
        with contextlib.ExitStack() as stack:
            if self._watch is not None:
                stack.enter_context(self._watch.trace.following())
            elif _series.chosen is not None and self._mode == Mode.RECORD:
                stack.enter_context(_series.chosen.following())
            yield
        if self._watch is not None:
            with _clock.examining():
                try:
                    self._watch.note_state()
                except Exception:  # the stage then always runs
                    self._watch = None

    def _after_warm_up(self, before: Layout, random_offset: int) -> None:
        if self._recording is not None:
            self._recording.note_warmed_up()
        if self._pools.shares_with_skippable():
            _layout.release_cache(collect=True)
            has_drawn = _random.default_generator().get_offset() != random_offset
            if (has_drawn and _runs_random_graphs) or Layout().blocks != before.blocks:
                self._pools.note_will_run()

    def _save(self, recording: Recording, holder: list[Any]) -> None:
        try:
            if self._watch is not None:
                self._watch.sort_changes(repeats=bool(self._stage.warm_ups))
            elif _has_own_fingerprint():
                raise _results.UnsaveableError("the Python objects that it can reach could not be examined")
            if self._stage.is_value or self._stage.warm_ups is not None:
                recording.check_writes()
            recording.save(holder, self._pools.with_graphs(), self._graph_key, f"{self._key}#torch")
        except _results.UnsaveableError as error:
            api.always_run(str(error))
        except Exception as error:
            api.always_run(f"its tensors could not be examined: {error!r}")

    def _after_running(self) -> None:
        outcome, recording = api.get_outcome(), self._recording
        is_saved = self._mode == Mode.RECORD and all(
            answer == b"\1" for answer in _ranks.allgather(bytes([outcome == Outcome.SAVED]))
        )
        if is_saved and recording and recording.note_saved():
            self._pools.note_saved()
        elif outcome != Outcome.MISS and self._pools.leave_unforeseen() and recording:
            recording.note_unrepeatable(self._stage.name)
        # If it has freed a workspace, eager code must not make the next one among the tensors.
        _prime(self._stage)
