"""The time to the first token, as the front end sees it. Nothing stays wrapped once it is reported."""

import sys
from typing import Any

from medusa_cuda.engines.patching import wrap
from medusa_cuda.engines.timing import FirstToken


def install() -> None:
    from vllm.platforms import current_platform
    from vllm.v1.engine.output_processor import OutputProcessor

    # Without NVML, asking for the name would give the front end a CUDA context.
    has_name = type(current_platform).__name__ == "NvmlCudaPlatform"
    clock = FirstToken("vLLM", lambda: current_platform.get_device_name() if has_name else "this GPU")

    def add_request(original: Any, *arguments: Any, **named: Any) -> Any:
        clock.request()
        return original(*arguments, **named)

    def process_outputs(original: Any, self: Any, engine_core_outputs: Any, *more: Any, **named: Any) -> Any:
        result = original(self, engine_core_outputs, *more, **named)
        if any(output.new_token_ids for output in engine_core_outputs):
            clock.token()
            while undo:
                undo.pop()()
        return result

    async def start_listening(original: Any, *arguments: Any, **named: Any) -> None:
        await original(*arguments, **named)
        clock.ready()

    undo = [
        wrap(OutputProcessor, "add_request", add_request),
        wrap(OutputProcessor, "process_outputs", process_outputs),
    ]
    if "uvicorn" in sys.modules:
        undo.append(wrap(sys.modules["uvicorn"].Server, "startup", start_listening))
