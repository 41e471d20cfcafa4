"""Times the whole start in the launcher, which is the process that sees requests come and tokens go."""

from collections.abc import Callable
from typing import Any

import torch

from medusa_cuda.engines import gate, metrics, patching, timing
from medusa_cuda.sglang import _config, _seams


def _server_up(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """It comes after SGLang's own warm-up request, so the next request is a client's."""
    first = timing.FirstToken(_config.ENGINE.name, lambda: torch.cuda.get_device_name(0))
    metrics.publish_ready(first.ready())
    first.watch(_seams.REQUEST, _seams.OUTPUT)
    return original(*arguments, **named)


def install() -> None:
    """A version without such a seam merely logs no time."""
    seam = next((one for one in _seams.SERVER_UP if gate.missing_seam({one: ()}) is None), None)
    if seam is not None:
        patching.wrap_seam(seam, _server_up)
