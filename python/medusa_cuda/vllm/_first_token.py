"""The time to the first token, as the front end sees it. Nothing stays wrapped once it is reported."""

from typing import Any

from medusa_cuda.engines import metrics, timing
from medusa_cuda.vllm import _config, _support


def _has_token(_processor: Any, engine_core_outputs: Any, *_: Any, **__: Any) -> bool:
    return any(output.new_token_ids for output in engine_core_outputs)


def install() -> None:
    from vllm.platforms import current_platform

    # Without NVML, asking for the name would give the front end a CUDA context.
    has_name = type(current_platform).__name__ == "NvmlCudaPlatform"
    clock = timing.FirstToken(
        _config.ENGINE.name, lambda: current_platform.get_device_name() if has_name else None
    )
    clock.watch(_support.REQUEST, _support.OUTPUT, _has_token)
    timing.when_listening(lambda: metrics.publish_ready(clock.ready()))
