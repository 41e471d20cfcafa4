"""Has SGLang send its warm-up request as soon as its server listens.

SGLang polls its own server with a pause of one second before each try, the first included. The server listens
within milliseconds, so the first few pauses are made shorter.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from medusa_cuda.engines import gate, patching
from medusa_cuda.sglang import _seams

_FIRST_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.4)


def _with_short_pauses(warm_up: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    thread, pauses = threading.get_ident(), iter(_FIRST_PAUSES)

    def sleep(original: Callable[[float], None], seconds: float) -> None:
        is_polling = threading.get_ident() == thread and seconds == 1
        original(next(pauses, seconds) if is_polling else seconds)

    with patching.wrapped(time, "sleep", sleep):
        return warm_up(*arguments, **named)


def _wait_and_warm_up(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """A program may give SGLang a warm-up function of its own, which is left alone."""
    warm_up: Any = named.get(_seams.WARM_UP_PARAMETER)
    if warm_up is patching.find(_seams.WARM_UP):
        named[_seams.WARM_UP_PARAMETER] = functools.partial(_with_short_pauses, warm_up)
    return original(*arguments, **named)


def install() -> None:
    """A version without these seams merely keeps its pauses."""
    if gate.missing_seam({_seams.WAIT_AND_WARM_UP: (), _seams.WARM_UP: ()}) is None:
        patching.wrap_seam(_seams.WAIT_AND_WARM_UP, _wait_and_warm_up)
