"""vLLM's profiling pass, which runs the largest batch to see how much memory that takes.

The model's forward pass is a stage, and its measurements are the stage's value. vLLM still measures the
memory before and after it. Where the pass is skipped, what it took at capture is added to that, so the room
that vLLM finds for the KV cache is still this start's own.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

import medusa_cuda.torch as medusa
from medusa_cuda import api
from medusa_cuda.engines import gate, patching
from medusa_cuda.vllm import _support

_STAGE = "profiling-pass"


def _free_bytes() -> int:
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info()[0])


class Pass:
    """`prepare` takes vLLM's pass, and is called first. Without `is_stage`, the pass then simply runs."""

    def __init__(
        self, runner: Any, prepare: Callable[[Callable[[], object]], None], *, is_stage: bool = True
    ) -> None:
        self._is_stage = is_stage
        self._runner = runner
        self._prepare = prepare
        self._peak = 0  # of the tensors that the skipped pass made and freed
        # What the skipped pass took for good, such as its kernels' code, and this start has not taken yet.
        self._untaken = 0

    @contextlib.contextmanager
    def as_stage(self) -> Iterator[None]:
        """Put it around the worker's measuring of its memory."""
        with (
            patching.wrapped(self._runner, "_dummy_run", self._run),
            patching.wrapped_seam(_support.MEASURE, self._measuring),
        ):
            yield

    def _run(self, original: Any, *arguments: Any, **named: Any) -> Any:
        """vLLM goes on to profile its sampler, which in every start gets zeros in place of the outputs."""
        if not named.get("is_profile"):
            return original(*arguments, **named)

        def forward_pass() -> list[Any]:
            outputs = original(*arguments, **named)
            return [None if one is None else (one.shape, str(one.dtype).partition(".")[2]) for one in outputs]

        def measure() -> list[Any]:
            outputs = forward_pass()
            peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            return [outputs, peak, free - _free_bytes()]

        self._prepare(forward_pass)
        if not self._is_stage:
            return original(*arguments, **named)
        medusa.scratch(self._runner.input_buffers)  # every step writes its own inputs
        free = _free_bytes()
        outputs, peak, taken = medusa.value(_STAGE, measure)
        if api.get_outcome() == api.Outcome.RESTORED:
            self._peak, self._untaken = peak, max(0, taken - (free - _free_bytes()))
            if not gate.is_part_on("profiling"):
                forward_pass()
                self._untaken = 0
        device = self._runner.device
        return tuple(
            one and torch.zeros(one[0], dtype=getattr(torch, one[1]), device=device) for one in outputs
        )

    @contextlib.contextmanager
    def _measuring(self, original: Any, *arguments: Any, **named: Any) -> Iterator[Any]:
        with original(*arguments, **named) as result:
            yield result
        more_peak = max(0, self._peak - result.transient_peak_headroom)
        result.transient_peak_headroom += more_peak
        result.total_consumed += self._untaken
        result.non_kv_cache_memory += more_peak + self._untaken
