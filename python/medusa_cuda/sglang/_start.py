"""A scheduler's start, from making its communicators to the end of its first request."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import medusa_cuda.torch as medusa  # from here on, it follows the ranks of torch.distributed
from medusa_cuda import api
from medusa_cuda.engines import answers, caches, gate
from medusa_cuda.sglang import _answers, _caches, _config, _features, _graphs, _kv_cache, _seams


def _is_speaker() -> bool:
    return bool(torch.distributed.get_rank() == 0)


def _gather(reason: str | None) -> list[str | None]:
    """Returns every rank's."""
    return list(_seams.find(_seams.WORLD)().all_gather_object(reason))


def _decline(reason: str) -> None:
    gate.decline(_seams.ENGINE, reason, is_speaker=_is_speaker())


class _Start:
    def __init__(self, scheduler: Any, carried: caches.Caches) -> None:
        medusa.compare_listed_only()
        self._scheduler = scheduler
        self._graphs = _graphs.Graphs()
        self._caches = carried
        self._undoers = [
            _seams.wrap(_seams.KV_BUDGET, self._kv_budget),
            _seams.wrap(_seams.CAPTURE_PREFILL, self._graphs.capture_phase),
            _seams.wrap(_seams.CAPTURE_DECODE, self._graphs.capture_phase),
            _seams.wrap(_seams.CAPTURE_ONE, self._graphs.capture_one),
            _seams.wrap(_seams.BATCH_RESULT, self._batch_result),
        ]

    def _withdraw(self) -> None:
        while self._undoers:
            self._undoers.pop()()

    def give_answers(self) -> None:
        """Capture compares memory as it is now: every graph is made, and no request has run."""
        if self._undoers:
            answers.give(_seams.ENGINE, _answers.of(self._scheduler), _gather, is_speaker=_is_speaker())

    def finish(self) -> None:
        """It follows SGLang's warm-up request, so that the archive carries what that request compiles."""
        if not self._undoers:
            return
        self._withdraw()
        self._caches.save()
        api.ready()

    def _take_own_model(self) -> str | None:
        runner = self._scheduler.tp_worker.model_runner
        reason = _features.why_not_model(runner)
        if reason is None:
            try:
                medusa.configure(_config.of(runner))
                medusa.track(model=runner.model)
            except (OSError, ValueError) as error:
                reason = f"the weights cannot be identified: {error}"
        return reason

    def _take_model(self) -> str | None:
        """Returns why not, on every rank, if any rank cannot."""
        return next(filter(None, _gather(gate.reason_from(self._take_own_model))), None)

    def _kv_budget(
        self, original: Callable[..., int], configurator: Any, pre_model_load_memory: float
    ) -> int:
        if (reason := self._take_model()) is not None:
            self._withdraw()
            _decline(reason)
            return original(configurator, pre_model_load_memory)
        fraction = self._scheduler.server_args.resolved_dict()["mem_fraction_static"]
        return _kv_cache.settle(
            configurator,
            original(configurator, pre_model_load_memory),
            pre_model_load_memory * (1 - fraction) * 2**30,
            is_speaker=_is_speaker(),
        )

    def _batch_result(
        self, original: Callable[..., Any], scheduler: Any, batch: Any, *arguments: Any, **named: Any
    ) -> Any:
        """The first request is SGLang's own warm-up. It ends in the same batch on every rank."""
        result = original(scheduler, batch, *arguments, **named)
        if any(request.finished() for request in batch.reqs):
            self.finish()
        return result


def _load_model(carried: caches.Caches, original: Callable[..., None], scheduler: Any) -> None:
    reason = gate.reason_from(
        lambda: _seams.missing_in_scheduler() or _features.why_not_settings(scheduler.server_args)
    )
    if reason is not None:
        _decline(reason)
        original(scheduler)
        return
    start = _Start(scheduler, carried)
    original(scheduler)
    start.give_answers()
    if scheduler.server_args.skip_server_warmup:
        start.finish()


def install() -> None:
    """It runs as the plugin loads, so the caches are watched before SGLang compiles or loads a kernel."""
    carried = _caches.find()

    def make_groups(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
        """The rank and its GPU are known by now, and the custom all-reduce is about to compile."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # makes the GPU's context current
            _caches.restore(carried)
        original(*arguments, **named)

    _seams.wrap(_seams.MAKE_GROUPS, make_groups)
    _seams.wrap(_seams.LOAD_MODEL, functools.partial(_load_model, carried))
