"""The KV cache's size. The room that vLLM finds for it in this start shows whether the saved size fits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import medusa_cuda.torch as medusa
from medusa_cuda import api
from medusa_cuda.engines.patching import wrap, wrapped
from medusa_cuda.torch import _graphs
from medusa_cuda.vllm import _all_reduce, _kernels

_SIZE = "kv-cache-size"
# Two starts measure a little differently. So much of the saved size may lie beyond the new measurement.
_SLACK = 1 / 256


def install(
    worker: Any, profiling: contextlib.AbstractContextManager[None], *, skips_passes: bool = True
) -> None:
    """`profiling` is put around vLLM's measurement. Without `skips_passes`, its trial graphs are no stage."""

    def determine_available_memory(original: Any) -> int:
        undo()
        runner = worker.model_runner
        is_extensible = worker.cache_config.enable_extensible_kv_cache
        with profiling, contextlib.ExitStack() as stack:
            if skips_passes and not is_extensible:  # with an extensible cache it estimates nothing
                stack.enter_context(
                    wrapped(runner, "profile_cudagraph_memory", lambda run: _graph_estimate(run, runner))
                )
            measured: int = original()
        # An extensible cache only reserves addresses for this size, and takes what fits after the capture.
        saved = api.get_condition(_SIZE)
        if saved is not None and not is_extensible and int(saved) * (1 - _SLACK) > measured:
            api.fail_condition(
                f"the KV cache had {int(saved) >> 20} MiB at capture, and only {measured >> 20} fit now, "
                "since something else holds more of the GPU's memory"
            )
        size = int(medusa.value(_SIZE, lambda: measured))
        if size < measured * (1 - _SLACK):
            api.log(f"the KV cache is limited to {size} bytes, as at capture, though {measured} fit now.")
        return size

    undo = wrap(worker, "determine_available_memory", determine_available_memory)


def _graph_estimate(run: Callable[[], int], runner: Any) -> int:
    """vLLM captures its graphs once with a small cache, only to see how much memory they take."""

    # Otherwise a Triton kernel that nothing else warms up is loaded from the carried cache at its first use.
    forbids_late_kernels = runner.vllm_config.observability_config.jit_monitor_mode == "error"

    def estimate() -> int:
        attributes = set(vars(runner))
        with (
            _all_reduce.unregistered(),
            _kernels.kept() if forbids_late_kernels else contextlib.nullcontext(),
        ):
            size = run()
        # Setting up the real cache makes these again, and until then nothing reads them.
        for name in set(vars(runner)) - attributes:
            delattr(runner, name)
        return size

    medusa.scratch(runner.input_buffers)  # the real capture's loop writes the same dummy batches again
    return int(medusa.value("graph-memory-estimate", estimate))


@contextlib.contextmanager
def measuring_after_graphs() -> Iterator[None]:
    """An extensible cache takes all the memory that is left, so restored graphs must have taken theirs."""
    from vllm.v1.worker import gpu_worker

    def measure(original: Any, *arguments: Any, **named: Any) -> Any:
        _graphs.build_all()
        return original(*arguments, **named)

    with wrapped(gpu_worker, "measure_kv_cache_blocks", measure):
        yield
