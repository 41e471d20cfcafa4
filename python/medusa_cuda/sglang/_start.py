"""A scheduler's start, from loading the model to the end of its first request."""

import os
from collections.abc import Callable
from typing import Any

import torch

import medusa_cuda.torch as medusa  # from here on, it follows the ranks of torch.distributed
from medusa_cuda import api
from medusa_cuda.engines import caches, gate
from medusa_cuda.sglang import _config, _features, _graphs, _kv_cache, _seams

_ALL_MEMORY = api.Range(1, 2**63)


def _cache_folders() -> dict[str, str]:
    """The last one holds the others unless the user has moved them, and a file is packed under the first."""
    return caches.compiler_folders() | {
        "jit": str(_seams.find(_seams.KERNEL_CACHE)()),
        "sglang": os.path.expanduser(_seams.find(_seams.VARIABLES).SGLANG_CACHE_DIR.get()),
    }


def _decline(reason: str) -> None:
    gate.decline(_seams.ENGINE, reason, is_speaker=torch.distributed.get_rank() == 0)


class _Start:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._graphs = _graphs.Graphs()
        self._caches = caches.Caches(_cache_folders())
        self._caches.restore()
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

    def finish(self) -> None:
        if not self._undoers:
            return
        self._withdraw()
        # Capture has compared its two starts after each graph. By now they differ by the seed of a request.
        api.mark_scratch(*_ALL_MEMORY)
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
        reason = gate.reason_from(self._take_own_model)
        return next(filter(None, _seams.find(_seams.WORLD)().all_gather_object(reason)), None)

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
            is_speaker=torch.distributed.get_rank() == 0,
        )

    def _batch_result(
        self, original: Callable[..., Any], scheduler: Any, batch: Any, *arguments: Any, **named: Any
    ) -> Any:
        """The first request is SGLang's own warm-up. It ends in the same batch on every rank."""
        result = original(scheduler, batch, *arguments, **named)
        if any(request.finished() for request in batch.reqs):
            self.finish()
        return result


def _load_model(original: Callable[..., None], scheduler: Any) -> None:
    reason = gate.reason_from(
        lambda: _seams.missing_in_scheduler() or _features.why_not_settings(scheduler.server_args)
    )
    if reason is not None:
        _decline(reason)
        original(scheduler)
        return
    start = _Start(scheduler)
    original(scheduler)
    if scheduler.server_args.skip_server_warmup:
        start.finish()


def install() -> None:
    _seams.wrap(_seams.LOAD_MODEL, _load_model)
