"""Times the whole start in the launcher, which is the process that sees requests come and tokens go."""

from collections.abc import Callable
from typing import Any

import torch

from medusa_cuda.engines import timing
from medusa_cuda.sglang import _seams


def _server_up(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """It comes after SGLang's own warm-up request, so the next request is a client's."""
    first = timing.FirstToken(_seams.ENGINE, lambda: torch.cuda.get_device_name(0))
    first.ready()

    def request(generate: Callable[..., Any], *given: Any, **by_name: Any) -> Any:
        first.request()
        return generate(*given, **by_name)

    def output(handle: Callable[..., Any], *given: Any, **by_name: Any) -> Any:
        first.token()
        while first.is_reported and undoers:
            undoers.pop()()
        return handle(*given, **by_name)

    undoers = [_seams.wrap(_seams.REQUEST, request), _seams.wrap(_seams.OUTPUT, output)]
    return original(*arguments, **named)


def install() -> None:
    _seams.wrap(_seams.SERVER_UP, _server_up)
