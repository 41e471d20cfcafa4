"""A scheduler's start, from making its communicators to the end of its first request."""

from collections.abc import Callable
from typing import Any

import torch

import medusa_cuda.torch  # noqa: F401  # from here on, it follows the ranks of torch.distributed
from medusa_cuda.engines import patching, plugin
from medusa_cuda.sglang import _answers, _caches, _config, _features, _graphs, _kv_cache, _seams


def _is_speaker() -> bool:
    return bool(torch.distributed.get_rank() == 0)


def _gather(reason: str | None) -> list[str | None]:
    """Returns the reason of every rank."""
    return list(patching.find(_seams.WORLD)().all_gather_object(reason))


class _Scheduler:
    """Its methods take the place of SGLang's, and are given the originals."""

    def __init__(self) -> None:
        self._start = plugin.Start(_config.ENGINE, _gather, _is_speaker)
        self._caches = _caches.find()
        self._graphs = _graphs.Graphs()

    def make_groups(self, original: Callable[..., None], *arguments: Any, **named: Any) -> None:
        """The rank and its GPU are known by now, and the custom all-reduce is about to compile."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # makes the GPU's context current
        self._start.restore_caches(self._caches)
        if torch.cuda.is_initialized():
            _caches.use_carried_triton_helper()
        original(*arguments, **named)

    def load_model(self, original: Callable[..., None], scheduler: Any) -> None:
        self._scheduler = scheduler
        if not self._start.admits(
            lambda: _seams.missing_in_scheduler() or _features.why_not_settings(scheduler.server_args),
            is_same_on_all_ranks=True,
        ):
            original(scheduler)
            return
        self._start.until_finished(
            patching.wrap_seam(_seams.KV_BUDGET, self._kv_budget),
            patching.wrap_seam(_seams.CAPTURE_PREFILL, self._capture_phase),
            patching.wrap_seam(_seams.CAPTURE_DECODE, self._capture_phase),
            patching.wrap_seam(_seams.CAPTURE_ONE, self._graphs.capture_one),
            patching.wrap_seam(_seams.BATCH_RESULT, self._batch_result),
        )
        original(scheduler)
        self._start.answer(_answers.of(scheduler))
        if scheduler.server_args.skip_server_warmup:
            self._start.finish()

    def _take_model(self) -> str | None:
        runner = self._scheduler.tp_worker.model_runner
        return _features.why_not_model(runner) or self._start.take_model(
            _config.of(runner), _config.weight_files(runner), runner.model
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

    def _capture_phase(self, original: Callable[[Any], None], runner: Any) -> None:
        with self._start.capturing():
            self._graphs.capture_phase(original, runner)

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
    patching.wrap_seam(_seams.LOAD_MODEL, scheduler.load_model)
