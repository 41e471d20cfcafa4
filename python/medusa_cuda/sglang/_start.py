"""A scheduler's start, from making its communicators to the end of its first request."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import medusa_cuda.torch  # noqa: F401  # from here on, it follows the ranks of torch.distributed
from medusa_cuda import api
from medusa_cuda.engines import caches, gate, patching, plugin
from medusa_cuda.sglang import (
    _answers,
    _caches,
    _config,
    _features,
    _graphs,
    _kv_cache,
    _lora,
    _seams,
    _stages,
)

_HAS_ALL_GRAPHS = "sglang#all-graphs"  # an archive without this condition has the stages of `_graphs`


def _is_speaker() -> bool:
    return bool(torch.distributed.get_rank() == 0)


def _has_older_archive() -> bool:
    """Every rank calls it, and gets the same answer."""
    is_older = api.get_condition(caches.FILES_KEY) is not None and api.get_condition(_HAS_ALL_GRAPHS) is None
    return any(plugin.gather("yes" if is_older else None))


class _Scheduler:
    """Its methods take the place of SGLang's, and are given the originals."""

    def __init__(self) -> None:
        self._start = plugin.Start(_config.ENGINE, plugin.gather, _is_speaker)
        self._caches = _caches.find()
        self._older: _graphs.Graphs | None = None
        self._stages = _stages.Stages()
        self._drafts: list[Any] = []  # model runners
        self._prefill: list[Any] = []  # graph runners
        self._decode: list[Any] = []

    def make_groups(self, original: Callable[..., None], *arguments: Any, **named: Any) -> None:
        """The rank and its GPU are known by now, and the custom all-reduce is about to compile."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # makes the GPU's context current
        self._start.restore_caches(self._caches)
        if torch.cuda.is_initialized():
            _caches.use_carried_triton_helper()
        original(*arguments, **named)

    def make_scheduler(self, original: Callable[..., None], scheduler: Any, *more: Any, **named: Any) -> None:
        original(scheduler, *more, **named)
        self._start.answer(_answers.of(scheduler, self._prefill, self._decode, plugin.gather))
        if scheduler.server_args.skip_server_warmup or _features.has_ranks_apart(scheduler.server_args):
            self._start.finish()
        elif not gate.has_declined():
            self._start.until_finished(patching.wrap_seam(_seams.BATCH_RESULT, self._batch_result))

    def load_model(self, original: Callable[..., None], scheduler: Any) -> None:
        self._scheduler = scheduler
        # Ranks may differ in their hosts' variables and in their groups' communicators, so all are asked.
        if not (
            self._start.admits(_seams.missing_in_scheduler, is_same_on_all_ranks=True)
            and self._start.admits(lambda: _features.why_not_settings(scheduler.server_args))
        ):
            original(scheduler)
            return
        if _has_older_archive():
            self._older = _graphs.Graphs()
        self._start.keep({_HAS_ALL_GRAPHS: b"1"})
        self._start.until_finished(
            patching.wrap_seam(_seams.LOAD_WEIGHTS, self._load_weights),
            patching.wrap_seam(_seams.KV_BUDGET, self._kv_budget),
            patching.wrap_seam(_seams.CAPTURE_PREFILL, functools.partial(self._capture_phase, self._prefill)),
            patching.wrap_seam(_seams.CAPTURE_DECODE, functools.partial(self._capture_phase, self._decode)),
        )
        if self._start.can_skip_passes(_features.exchange_beyond_nccl(scheduler.server_args)):
            capture_one = (self._older or self._stages).capture_one
            self._start.until_finished(*(patching.wrap_seam(one, capture_one) for one in _seams.CAPTURE_ONE))
        if scheduler.enable_lora and gate.missing_seam({_seams.LORA_BUFFERS: ()}) is None:
            self._start.until_finished(patching.wrap_seam(_seams.LORA_BUFFERS, _lora.make_buffers))
        original(scheduler)
        self._start.take_state()

    def _load_weights(self, original: Callable[..., Any], runner: Any, *arguments: Any, **named: Any) -> Any:
        if runner.is_draft_worker:
            self._drafts.append(runner)
        return original(runner, *arguments, **named)

    def _take_model(self) -> str | None:
        runner, drafts = self._scheduler.tp_worker.model_runner, self._drafts
        return _features.why_not_model(runner, drafts) or self._start.take_model(
            _config.of(runner, drafts),
            (file for one in (runner, *drafts) for file in _config.weight_files(one)),
            runner.model,
            [one.model for one in drafts] or None,
        )

    def _kv_budget(
        self, original: Callable[..., int], configurator: Any, pre_model_load_memory: float
    ) -> int:
        if not self._start.admits(self._take_model):
            return original(configurator, pre_model_load_memory)
        fraction = self._scheduler.server_args.resolved_dict()["mem_fraction_static"]
        return _kv_cache.settle(
            configurator,
            original(configurator, pre_model_load_memory),
            pre_model_load_memory * (1 - fraction) * 2**30,
            is_speaker=_is_speaker(),
        )

    def _capture_phase(
        self, runners: list[Any], original: Callable[..., None], runner: Any, *arguments: Any, **named: Any
    ) -> None:
        runners.append(runner)
        with self._start.capturing():
            if self._older is not None:
                self._older.capture_phase(lambda one: original(one, *arguments, **named), runner)
            else:
                original(runner, *arguments, **named)
                self._stages.catch_up()

    def _batch_result(
        self, original: Callable[..., Any], scheduler: Any, batch: Any, *arguments: Any, **named: Any
    ) -> Any:
        """The start ends with SGLang's own warm-up request, so that the archive carries what that compiles.
        The request finishes in the same batch on every rank."""
        result = original(scheduler, batch, *arguments, **named)
        if any(request.finished() for request in batch.reqs):
            self._start.finish()
        return result


def install() -> None:
    """It runs as the plugin loads, so the caches are watched before SGLang compiles or loads a kernel."""
    scheduler = _Scheduler()
    patching.wrap_seam(_seams.MAKE_GROUPS, scheduler.make_groups)
    patching.wrap_seam(_seams.MAKE_SCHEDULER, scheduler.make_scheduler)
    patching.wrap_seam(_seams.LOAD_MODEL, scheduler.load_model)
