"""Readiness, and times from the start of the engine's first process, which include its imports."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from medusa_cuda import api
from medusa_cuda.engines import patching

_STARTED = "MEDUSA_ENGINE_STARTED"  # for the processes that the engine starts later


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def note_start() -> None:
    """Call it in every process, as soon as the plugin loads. The first one's start counts."""
    if _STARTED in os.environ:
        return
    try:
        with open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
        os.environ[_STARTED] = str(ticks / os.sysconf("SC_CLK_TCK"))
    except OSError:
        os.environ[_STARTED] = str(_now())


def since_start() -> float:
    note_start()
    return _now() - float(os.environ[_STARTED])


def when_listening(then: Callable[[], None]) -> None:
    """Calls `then` once uvicorn's server listens, if this process has imported uvicorn."""

    async def start_listening(original: Any, *arguments: Any, **named: Any) -> None:
        undo()
        await original(*arguments, **named)
        then()

    if "uvicorn" in sys.modules:
        undo = patching.wrap(sys.modules["uvicorn"].Server, "startup", start_listening)


class FirstToken:
    """Logs one line, in the process that sees requests come and tokens go."""

    def __init__(self, engine: str, gpu_name: Callable[[], str | None]) -> None:
        self._engine = engine
        self._gpu = "this GPU"
        with contextlib.suppress(Exception):  # this process need not have a GPU
            self._gpu = gpu_name() or self._gpu
        self._ready = self._request = 0.0
        self.is_reported = False

    def ready(self) -> float:
        self._ready = since_start()
        return self._ready

    def request(self) -> None:
        self._request = self._request or since_start()

    def token(self) -> None:
        """The wait for a first request is not the engine's, so it is left out."""
        if self.is_reported or not self._request:
            return
        self.is_reported = True
        self._ready = min(self._ready or self._request, self._request)
        answer = since_start() - self._request
        api.log(
            f"{self._engine}'s time to first token on {self._gpu} was {self._ready + answer:.2f} s: "
            f"{self._ready:.2f} s from the start of its process until ready, and {answer:.2f} s for the "
            "first request"
        )

    def watch(
        self, request: str, output: str, has_token: Callable[..., bool] = lambda *_, **__: True
    ) -> None:
        """Wraps the seams at which a request comes and an output goes, until the first token is reported.

        `has_token` is given the arguments of the seam `output`.
        """

        def on_request(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            self.request()
            return original(*arguments, **named)

        def on_output(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            result = original(*arguments, **named)
            with contextlib.suppress(AttributeError, TypeError):  # another release's outputs may differ
                if has_token(*arguments, **named):
                    self.token()
            while self.is_reported and undoers:
                undoers.pop()()
            return result

        undoers = [patching.wrap_seam(request, on_request), patching.wrap_seam(output, on_output)]
